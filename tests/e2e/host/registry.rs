//! Pulls from a real registry, which demands a login.

use longshore_tests::*;

const PULL: &str = "/images/create";

struct Scene {
    pool: Pool,
    proxy: Proxy,
    /// The workers' Docker configuration, and the first directory on their PATH.
    config: Tree,
    registry: Registry,
    private: PrivateEngine,
    image: String,
}

impl Scene {
    /// The registry has the image, and the engine does not.
    fn new() -> Self {
        let (private, own_config) = (PrivateEngine::start(&[]), Tree::empty());
        let (registry, image) =
            (Registry::beside(&private), format!("{}/sandbox", Registry::ADDRESS));
        let [user, password] = Registry::LOGIN;
        let login = ["login", "-u", user, "-p", password, Registry::ADDRESS];
        for command in [&login[..], &["tag", GNU, &image], &["push", &image], &["rmi", &image, GNU]]
        {
            private.engine.command(command).env("DOCKER_CONFIG", own_config.path()).run().ok();
        }
        let proxy = Proxy::to_engine(&private.engine);
        Self { pool: Pool::declared(), proxy, config: Tree::empty(), registry, private, image }
    }

    fn worker(&self) -> Worker {
        let path = format!("{}:{}", self.config.path().display(), std::env::var("PATH").unwrap());
        let flags = ["--allow-image", "*", "--log-level", "debug", "--concurrency", "2"];
        let mut command = self.pool.worker_command(&flags);
        command.env("DOCKER_HOST", &self.proxy.address).env("DOCKER_CONFIG", self.config.path());
        Worker::ready(command.env("PATH", path))
    }

    fn configure(&self, config: &Value) {
        self.config.file("config.json", config.to_string());
    }

    fn log_in(&self, password: &str) {
        let auth = base64(format!("{}:{password}", Registry::LOGIN[0]));
        self.configure(&json!({"auths": {Registry::ADDRESS: {"auth": auth}}}));
    }

    fn job(&self, sandbox: &Sandbox, tag: &str) -> Value {
        let create = json!({"image": format!("{}{tag}", self.image)});
        creating(sandbox).with("create", create).with("start", false)
    }
}

#[test]
fn a_private_image_is_pulled_with_the_workers_login_once_for_many_jobs() {
    let scene = Scene::new();
    let (pool, workers) = (&scene.pool, [scene.worker(), scene.worker()]);
    let (sandboxes, mut said) = ([(); 6].map(|()| scene.private.engine.reserve()), String::new());
    let mut assert_refused = |tag: &str, advice: &str| {
        let verdict = pool.run(&scene.job(&sandboxes[0], tag));
        verdict.assert_failed("create_failed", "absent");
        assert!(
            verdict["data"]["attempt"] == 1 && verdict.to_string().contains(advice),
            "{verdict}"
        );
        said += &verdict.to_string();
    };
    assert_refused("", "docker login");
    scene.log_in("wrong-secret");
    assert_refused("", "is valid");
    scene.log_in(Registry::LOGIN[1]);
    assert_refused(":unknown", "check its name");

    let (progress, earlier_pulls) = (pool.subscribe("progress"), scene.proxy.requests(PULL).len());
    scene.proxy.inject(PULL, Fault::HoldAfter(0));
    let jobs = sandboxes.each_ref().map(|sandbox| scene.job(sandbox, ""));
    jobs.iter().for_each(|job| pool.publish(job));
    workers[0].wait_for_metric(r#"longshore_jobs_waiting{reason="pull"}"#, 5.);
    wait_until("progress", || pool.next_event(&progress)["data"]["activity"] == "pulling");
    // The containerd store gives no size for a layer that arrives between two of its reports.
    if !scene.private.engine.docker(&["info"]).ok().contains("io.containerd.snapshotter") {
        // The next step is held too, so that a `progress` event is sure to have the pull's bytes.
        scene.proxy.inject(UPLOAD, Fault::HoldAfter(0));
        wait_until("its bytes", || pool.next_event(&progress)["data"]["fetched_bytes"].is_u64());
    }
    scene.proxy.mend();
    for _ in &jobs {
        assert_eq!(pool.next_result().assert_succeeded()["files"], 1);
    }
    assert_eq!(scene.proxy.requests(PULL).len(), earlier_pulls + 1);
    said.extend(workers.iter().map(|worker| worker.process.stderr()));
    let auth = base64(Registry::LOGIN.join(":"));
    assert!(!said.contains("-secret") && !said.contains(&auth));

    helpers_and_outages(&scene, &sandboxes);
    the_variable_comes_before_the_file(&scene, &sandboxes);
}

fn the_variable_comes_before_the_file(scene: &Scene, sandboxes: &[Sandbox]) {
    sandboxes[0].docker(&["rm"]);
    scene.private.engine.docker(&["rmi", &scene.image]).ok();
    scene.log_in("wrong-secret");
    let logins = json!({"auths": {Registry::ADDRESS: {"auth": base64(Registry::LOGIN.join(":"))}}});
    let mut command = longshore(&["import", "--json", "--job", "-"]);
    command.env("DOCKER_HOST", &scene.proxy.address).env("DOCKER_CONFIG", scene.config.path());
    command.env("DOCKER_AUTH_CONFIG", logins.to_string());
    command.run_with(scene.job(&sandboxes[0], "").to_string()).json().assert_succeeded();
}

/// A helper that fails, and then a registry that is down, each cost an attempt and no more.
fn helpers_and_outages(scene: &Scene, sandboxes: &[Sandbox]) {
    let (pool, retries) = (&scene.pool, scene.pool.subscribe("retrying"));
    for sandbox in sandboxes {
        sandbox.docker(&["rm"]);
    }
    scene.private.engine.docker(&["rmi", &scene.image]).ok();
    let helper = |script: &str| {
        let name = "docker-credential-test";
        scene.config.file(name, format!("#!/bin/sh\n{script}\n")).chmod(name, 0o755);
    };
    helper("cat > /dev/null; echo helper-secret; exit 1");
    scene.configure(&json!({"credHelpers": {Registry::ADDRESS: "test"}}));
    pool.publish(&scene.job(&sandboxes[0], ""));
    let message = pool.next_event(&retries).text("/data/error/message").to_owned();
    assert!(
        message.contains("`docker-credential-test get` failed") && !message.contains("-secret")
    );

    scene.registry.stop();
    let [user, password] = Registry::LOGIN;
    let answer = json!({"Username": user, "Secret": password});
    helper(&format!(r#"[ "$1 $(cat)" = "get {}" ] && echo '{answer}'"#, Registry::ADDRESS));
    wait_until("a retry", || pool.next_event(&retries).to_string().contains("check the registry"));
    scene.registry.start();
    pool.next_result().assert_succeeded();
}
