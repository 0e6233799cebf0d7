//! Pulls from a real registry.

use longshore_tests::*;

#[test]
fn a_pull_is_retried_while_the_registry_is_down_and_not_if_it_lacks_the_image() {
    let (pool, tree, private) = (Pool::declared(), Tree::small(), PrivateEngine::start(&[]));
    let (registry, engine) = (Registry::beside(&private), &private.engine);
    let image = format!("{}/sandbox", Registry::ADDRESS);
    for command in [&["tag", GNU, &image][..], &["push", &image], &["rmi", &image, GNU]] {
        engine.docker(command).ok();
    }
    let mut worker = pool.worker_command(&["--allow-image", "*"]);
    let (_worker, retries) =
        (Worker::ready(worker.env("DOCKER_HOST", engine.host())), pool.subscribe("retrying"));
    let sandbox = engine.reserve();
    let creating =
        |image: &str| job(&sandbox.name, &tree, "/app").with("create", json!({"image": image}));

    let missing = pool.run(&creating(&format!("{image}:unknown")));
    missing.assert_failed("create_failed", "absent");
    assert_eq!(missing["data"]["attempt"], 1);

    registry.stop();
    pool.publish(&creating(&image));
    assert_eq!(pool.next_event(&retries).text("/data/error/code"), "create_failed");
    registry.start();
    pool.next_result().assert_succeeded();
    sandbox.listing("/app").assert_is(&tree.expected(0, 0));
}
