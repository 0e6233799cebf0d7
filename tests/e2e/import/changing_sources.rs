//! A source that changes in mid-copy never yields a corrupt success, or a way out of the tree.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::FileExt,
};

use longshore_tests::*;

use super::plain_transport;

/// Holds the upload inside the tree's one large file, which is where the walk then stands.
fn import_while(tree: &Tree, transport: &str, change: impl FnOnce()) -> (Value, Sandbox, Proxy) {
    let (sandbox, proxy) = (Sandbox::run(GNU, &[]), Proxy::to_engine(&Engine::default()));
    proxy.inject("", Fault::HoldAfter(1 << 20));
    let mut import = longshore(&["import", "--json", "--transport", transport]);
    let mut running = import
        .arg(tree.path())
        .arg(format!("{}:/tree", sandbox.name))
        .env("DOCKER_HOST", &proxy.address)
        .start();
    proxy.wait_until_holding(1);
    change();
    proxy.mend();
    (running.finish().json(), sandbox, proxy)
}

#[test]
fn a_file_that_grows_shrinks_or_is_rewritten_fails_the_import() {
    let changes: [fn(File); 3] = [
        |mut file| file.write_all(b"more").unwrap(),
        |file| file.set_len(1000).unwrap(),
        |file| {
            let mtime = file.metadata().unwrap().modified().unwrap();
            file.set_len(0)
                .and_then(|()| file.write_all_at(b"new", 0))
                .and_then(|()| file.set_len(32 << 20))
                .unwrap();
            file.set_modified(mtime).unwrap();
        },
    ];
    for transport in [plain_transport(), "exec"] {
        for change in changes {
            let tree = Tree::bulky();
            let (event, ..) = import_while(&tree, transport, || {
                change(File::options().append(true).open(tree.place("bulk")).unwrap())
            });
            event.assert_failed("source_changed", "kept");
            assert_eq!(event["data"]["error"]["path"], json!(tree.place("bulk")));
        }
    }
}

/// Two like directories, and the name of the one that the walk takes second.
fn twins() -> (Tree, String) {
    let tree = Tree::empty();
    tree.hole("one/bulk", 32 << 20).hole("two/bulk", 32 << 20);
    let second = fs::read_dir(tree.path()).unwrap().nth(1).unwrap().unwrap().file_name();
    (tree, second.into_string().unwrap())
}

#[test]
fn an_entry_that_vanishes_aborts_the_request() {
    let (tree, second) = twins();
    let (event, _sandbox, proxy) =
        import_while(&tree, plain_transport(), || fs::remove_dir_all(tree.place(&second)).unwrap());
    event.assert_failed("source_changed", "kept");
    // The last chunk of an HTTP body, which would have the engine answer 200.
    assert!(proxy.requests(UPLOAD).iter().all(|end| !end.ends_with(b"\r\n0\r\n\r\n")));
}

#[test]
fn a_directory_swapped_for_a_symlink_is_not_followed() {
    let ((tree, second), outside) = (twins(), Tree::empty());
    outside.file("secret", "x");
    let (event, sandbox, _) = import_while(&tree, plain_transport(), || {
        fs::remove_dir_all(tree.place(&second)).unwrap();
        tree.symlink(&second, outside.path());
    });
    event.assert_failed("source_changed", "kept");
    assert_eq!(sandbox.sh("find /tree -name secret"), "");
}
