pytest_plugins = ["cgcheck"]
