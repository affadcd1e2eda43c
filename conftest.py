pytest_plugins = ["cgcheck.plugin"]
