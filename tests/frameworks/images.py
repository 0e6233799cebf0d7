DEBIAN = "longshore-test/debian"
