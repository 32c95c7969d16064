pytest_plugins = [
    "pytester",
    "tests.harness.fixtures",
    "tests.harness.frameworks",
    "tests.harness.leaks",
    "tests.harness.skips",
]
