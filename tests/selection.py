"""Which cases plain `pytest` runs."""

import collections

from tests.helpers import platform


def quick_cases(items):
    """The set of those among the collected `items`."""
    cases_by_test = collections.defaultdict(list)
    for item in items:
        if not _is_left_for_full(item):
            cases_by_test[item.parent, item.originalname].append(item)
    quick = set()
    for cases in cases_by_test.values():
        quick.update(_covering(cases))
    return quick


def _is_left_for_full(item):
    if item.get_closest_marker("full"):
        return True
    # On a CPU, the accelerator's tests repeat the others.
    return item.get_closest_marker("accelerator") is not None and platform() == "cpu"


def _covering(cases):
    """Of a test with several `parametrize` tables, a few cases in which each row occurs."""
    tables = [mark.args[0] for mark in cases[0].iter_markers("parametrize")]
    if len(tables) < 2:
        return cases
    rows = {case: {_row(case, table) for table in tables} for case in cases}
    unseen = set().union(*rows.values())
    chosen = []
    while unseen:
        best = max(cases, key=lambda case: len(rows[case] & unseen))
        chosen.append(best)
        unseen -= rows[best]
    return chosen


def _row(case, names):
    """A key for the row that `case` takes from the table with these column names."""
    if isinstance(names, str):
        names = [names]
    # Not every value can be hashed, but the cases of one row share its objects.
    return tuple((name, id(case.callspec.params[name])) for name in names)
