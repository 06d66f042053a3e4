"""Printing figures as Markdown."""

import statistics


def print_table(rows):
    """Print named rows as they come, and then the mean and the least of each column of ratios."""
    table = []
    for name, row in rows:
        if not table:
            print(f"| Workload | {' | '.join(row)} |\n|{'---|' * (len(row) + 1)}")
        table.append(row)
        print(f"| {name} | {' | '.join(_cell(k, v) for k, v in row.items())} |", flush=True)
    for key in (key for key in table[0] if "ratio" in key):
        ratios = [row[key] for row in table if key in row]
        mean = statistics.geometric_mean(ratios)
        print(f"\n{key}: geometric mean {mean:.2f}, least {min(ratios):.2f}")
    return table


def _cell(column, value):
    if isinstance(value, str | int):
        return str(value)
    return format(value, ".2f" if "ratio" in column else ".0e" if "error" in column else ".3g")
