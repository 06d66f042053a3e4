"""Control groups as files, and how many of 16 cores each set of them allows."""

QUOTAS = [
    ({}, 16),
    ({"cpu.max": "max 100000\n"}, 16),
    ({"cpu.max": ""}, 16),
    ({"cpu.max": "250000 100000\n"}, 3),
    ({"a/cpu.max": "50000 100000\n", "a/b/cpu.max": "400000 100000\n"}, 1),
    ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
    ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
]


def write_groups(folder, files):
    for name, text in (files | {"membership": "10:memory:/c\n0::/a/b\n"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
