//! `amqps` with client certificates, and the least permissions that docs/security.md gives.

use longshore_tests::*;

/// The three patterns of a user's `rabbitmqctl set_permissions` in the docs, for this pool.
fn documented_permissions(user: &str, pool: &str) -> Vec<String> {
    let page = std::fs::read_to_string(repository().join("docs/security.md")).unwrap();
    let command = page.split_once(&format!("set_permissions {user} ")).unwrap().1;
    command
        .split('\'')
        .skip(1)
        .step_by(2)
        .take(3)
        .map(|pattern| pattern.replace("POOL", pool))
        .collect()
}

#[test]
fn a_pool_works_over_mutual_tls_with_the_least_permissions() {
    let (certificates, port) = (Certificates::issue(), free_port());
    let [ca, cert, key, server_cert, server_key] =
        ["ca.pem", "cert.pem", "key.pem", "server.pem", "server-key.pem"]
            .map(|name| certificates.file(name));
    let settings = format!(
        "listeners.ssl.1 = 127.0.0.1:{port}\nssl_options.cacertfile = {ca}\nssl_options.certfile = {server_cert}\n\
         ssl_options.keyfile = {server_key}\nssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true"
    );
    let broker = PrivateBroker::start(&[("extra.conf", &settings)]);
    let (pool, tree, sandbox) = (Pool::on(&broker.url), Tree::bulky(), Sandbox::run(BUSYBOX, &[]));
    for user in ["worker", "producer"] {
        broker.ctl(&["add_user", user, "s3cret"]);
        let patterns = documented_permissions(user, &pool.name);
        broker.ctl(&["set_permissions", user, &patterns[0], &patterns[1], &patterns[2]]);
    }
    // The worker must be able to declare all of it.
    ["jobs", "results", "dead", "control"]
        .map(|kind| pool.queue(kind))
        .iter()
        .chain(&pool.delay_queues())
        .for_each(|queue| pool.amqp.delete(queue));

    let url = |user: &str| format!("amqps://{user}:s3cret@127.0.0.1:{port}");
    let tls = ["--amqp-ca", &ca, "--amqp-cert", &cert, "--amqp-key", &key];
    let (proxy, events) = (Proxy::to_engine(&Engine::default()), pool.subscribe("succeeded"));
    let worker = Worker::ready(
        pool.worker_command(&tls)
            .args(["--amqp-url", &url("worker")])
            .env("DOCKER_HOST", &proxy.address),
    );
    let producer = |arguments: &[&str]| {
        let mut command = pool.command(arguments);
        command.args(["--amqp-url", &url("producer")]);
        command
    };
    let submit = ["submit", tree.path().to_str().unwrap(), &format!("{}:/app", sandbox.name)]
        .map(str::to_owned);
    proxy.inject(UPLOAD, Fault::Refuse);
    let mut submitting = producer(&[&submit[0], &submit[1], &submit[2]]).args(tls).start();
    worker.process.wait_until_it_says("will try again");
    proxy.mend();
    submitting.finish().assert_exit(0, "succeeded");
    pool.next_event(&events);
    producer(&["cancel", "some-job"]).args(tls).run().ok();
    worker.process.wait_until_it_says("cancel noted");
    producer(&["exec", "some-job"])
        .args(tls)
        .args(["--", "true"])
        .run()
        .assert_exit(125, "has no sandbox");
    pool.publish_raw(b"junk", Default::default());
    wait_until("the dead letter", || pool.waiting("dead") == 1);

    producer(&["dead", "list"]).args(tls).run().assert_exit(3, "ACCESS");
    producer(&["cancel", "some-job"]).args(&tls[..2]).run().assert_exit(3, "cannot connect");
    producer(&["cancel", "some-job"]).args(&tls[2..]).run().assert_exit(3, "certificate");
}
