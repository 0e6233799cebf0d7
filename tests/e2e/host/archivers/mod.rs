//! Archives as real tools write them.

mod comparison;
mod odd_tars;
mod odd_zips;

use longshore_tests::*;

/// Loads every file of `archives` into a directory of its name, in one job.
#[track_caller]
fn load_all(archives: &Tree, sandbox: &Sandbox) -> Vec<String> {
    let names: Vec<_> = archives.sh("ls").lines().map(str::to_owned).collect();
    let source =
        |name| json!({"archive": {"path": archives.place(name)}, "dest": format!("/{name}")});
    let sources: Value = names.iter().map(source).collect();
    import_job(&job(&sandbox.name, "/", "/").with("sources", sources)).assert_succeeded();
    names
}

fn varied_tree() -> Tree {
    let (tree, long) = (Tree::small(), format!("{}/{}", "d".repeat(120), "f".repeat(120)));
    tree.file(&long, "long").file("é\nnew\\line", "odd").file("empty", "").directory("void");
    tree.symlink("link", &long)
        .symlink("out", "../../etc")
        .chmod("README.md", 0o751)
        .chmod("void", 0o550);
    tree
}

#[test]
fn tars_of_every_tool_and_compression_arrive_as_the_tree_was() {
    let (tree, archives, sandbox) = (varied_tree(), Tree::empty(), Sandbox::run(BUSYBOX, &[]));
    tree.hard_link("same", "src/main.rs");
    tree.sh(&format!(
        "for at in 1 3 5 7 9 11; do echo data | dd of=holes bs=64K seek=$at status=none; done; truncate -s 1M holes
         a={}; export LC_ALL=C.UTF-8
         tar -cSf $a/gnu .; tar -cjf $a/gnu-twice . ./README.md; tar -cJf $a/labelled -V label .
         for version in 0.0 0.1 1.0; do tar -cSzf $a/pax-$version --format pax --sparse-version $version .; done
         for flag in gzip bzip2 xz zstd; do bsdtar -cf - --$flag . > $a/bsd-$flag; done
         for packer in gzip bzip2 xz zstd; do tar -c . | split -b 9000 --filter $packer > $a/members-$packer; done
         tar -c . | pzstd -q > $a/pzstd
         python3 -c 'import sys, tarfile; t = tarfile.open(sys.argv[1], \"w:gz\"); t.add(\".\"); t.close()' $a/python",
        archives.path().display()
    ));
    for name in load_all(&archives, &sandbox) {
        println!("{name}");
        sandbox.listing(&format!("/{name}")).assert_is(&tree.expected(0, 0));
    }
}

#[test]
fn zips_and_the_archives_of_git_arrive_with_their_content_and_modes() {
    let (tree, archives, sandbox) = (varied_tree(), Tree::empty(), Sandbox::run(BUSYBOX, &[]));
    let repository = Tree::empty();
    tree.sh(&format!(
        "a={}; export LC_ALL=C.UTF-8; rm é*
         zip -qry $a/info.zip .; zip -qry -fz $a/zip64.zip .; zip -qry -Z bzip2 $a/bzip2.zip .
         bsdtar -cf - --format zip . | cat > $a/bsd-piped.zip
         export GIT_DIR={} GIT_WORK_TREE=.; git init -q; git add .; git commit -qm one
         git -c tar.umask=022 archive -o $a/git.tar.gz HEAD; git archive -o $a/git.zip HEAD",
        archives.path().display(),
        repository.path().display(),
    ));
    for name in load_all(&archives, &sandbox) {
        println!("{name}");
        let [found, expected] =
            [sandbox.listing(&format!("/{name}")), tree.expected(0, 0)].map(|mut listing| {
                // Git knows neither empty directories nor any mode but the owner's right to execute.
                listing.0.retain(|path, _| !name.starts_with("git") || !path.ends_with("void"));
                listing.changed(|entry| {
                    (entry.mtime, entry.mode) =
                        (0, entry.mode & if name.starts_with("git") { 0o700 } else { 0o777 })
                })
            });
        found.assert_is(&expected);
    }
}

#[test]
fn zips_from_windows_and_python_get_slashes_and_usable_modes() {
    let (archives, sandbox) = (Tree::empty(), Sandbox::run(BUSYBOX, &[]));
    archives.sh(
        r#"python3 - <<'END'
import zipfile
for name, method, system in [("windows", zipfile.ZIP_DEFLATED, 0), ("lzma", zipfile.ZIP_LZMA, 0), ("ntfs", zipfile.ZIP_STORED, 11)]:
    with zipfile.ZipFile(name, "w") as archive:
        for entry, content in [("dir\\", ""), ("dir\\sub\\cafX.txt", "text")]:
            info = zipfile.ZipInfo(entry, (2020, 1, 2, 3, 4, 6))
            info.create_system = system
            archive.writestr(info, content, method)
            info.external_attr = 0
    old_code_page = open(name, "rb").read().replace(b"cafX", b"caf\x82")
    open(name, "wb").write(old_code_page)
END"#,
    );
    for name in load_all(&archives, &sandbox) {
        let found =
            sandbox.sh(&format!("cd /{name}; stat -c '%a %Y' dir dir/sub/café.txt; cat dir/sub/*"));
        assert_eq!(found, "755 1577934246\n644 1577934246\ntext", "{name}");
    }
}

#[test]
fn without_privileges_closed_entries_are_opened_with_a_warning_and_cleaned_up() {
    let (tree, files, sandbox) = (Tree::small(), Tree::empty(), Sandbox::run(BUSYBOX, &[]));
    tree.chmod("README.md", 0).chmod("src", 0o500);
    files.sh(&format!("tar -cf closed.tar -C {} .; mkdir tmp", tree.path().display()));
    let mut import = longshore(&["import", "--json", "--unpack"]);
    import
        .arg(files.place("closed.tar"))
        .arg(format!("{}:/app", sandbox.name))
        .env("TMPDIR", files.place("tmp"));
    let verdict = wrapped(&["setpriv", "--bounding-set", "-all"], &import).run().json();
    assert_eq!(verdict.warning_codes(), ["mode_not_kept"]);
    assert_eq!(sandbox.sh("stat -c %a /app/README.md /app/src"), "400\n500");
    assert_eq!(files.sh("ls -A tmp"), "");
}
