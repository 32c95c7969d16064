import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fanout.errors import UsageError
from fanout.hosts.ranges import fold_hosts
from fanout.hosts.sources import load_hosts

HOSTS = """
alice@a slots=4
b gpus=7,6,5
n[1-3]
nat port=2201 slots=2
nat port=2202 slots=2
[::1] port=22
idle gpus=free:1
"""


def chosen(**options):
    hosts = load_hosts(HOSTS, environ={}, **options)
    return [(host.label, host.gpus, host.slots) for host in hosts]


@pytest.mark.parametrize(
    ("include", "exclude", "hosts"),
    [
        ("n3,n1,a", None, [("a", None, 4), ("n1", None, None), ("n3", None, None)]),
        ("a:2,0@n1", None, [("a", "0,2", 2), ("n1", None, None)]),
        ("a:0-1,3,n1:5,4", None, [("a", "0-1,3", 3), ("n1", "4-5", None)]),
        ("a:0@a:1", None, [("a", "0-1", 2)]),
        ("a:0@a", None, [("a", None, 4)]),
        ("n[1,2]:0", None, [("n1", "0", None), ("n2", "0", None)]),
        ("n1:GPU-5c1f,GPU-77aa", None, [("n1", "GPU-5c1f,GPU-77aa", None)]),
        ("b:5,7", None, [("b", "7,5", None)]),
        ("nat", None, [("nat:2201", None, 2), ("nat:2202", None, 2)]),
        ("nat:2202:1", None, [("nat:2202", "1", 1)]),
        ("[::1]:22", None, [("[::1]:22", None, None)]),
        ("::1", None, [("[::1]:22", None, None)]),
        ("[::1]:0,1", None, [("[::1]:22", "0-1", None)]),
        ("a,b", "a:1@b:6", [("a", "0,2-3", 3), ("b", "7,5", None)]),
        ("n1:0-2", "n1:1", [("n1", "0,2", None)]),
        (None, "a:0-3,b,n[1-3],nat:2201,[::1],idle", [("nat:2202", None, 2)]),
    ],
)
def test_filters(include, exclude, hosts):
    assert chosen(include=include, exclude=exclude) == hosts


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"include": "n[1-5]"}, "--include: no host matches 'n[4-5]' | The hosts are 'a,b,n[1-3],"),
        ({"exclude": "z:0"}, "--exclude: no host matches 'z'"),
        ({"exclude": "nat:2203"}, "no host matches 'nat:2203'"),
        ({"include": "alice@a"}, "@ separates hosts"),
        ({"include": ""}, "empty name"),
        ({"include": "a@@b"}, "empty name"),
        ({"include": "a:"}, "empty"),
        ({"include": "a:free"}, "needs a count"),
        ({"include": "a:all"}, "not a list of device ids"),
        ({"include": "a:0,0"}, "twice"),
        ({"include": "a:4"}, "a has no device 4, only 0-3"),
        ({"exclude": "b:0"}, "b has no device 0, only 7,6,5"),
        ({"exclude": "n1:0"}, "devices of n1 are not known"),
        ({"include": "idle:0"}, "free:1"),
        ({"include": "a", "exclude": "a"}, "leaves no hosts"),
        ({"exclude": "n[1-999999999]"}, "more than 100,000"),
        ({"nnodes": 10}, "--nnodes 10 is more than the 9 listed"),
        ({"nnodes": 2, "include": "a"}, "the 1 left by the filters"),
        ({"nnodes": 0}, "at least one"),
    ],
)
def test_bad_filters(options, said):
    with pytest.raises(UsageError) as caught:
        chosen(**options)
    assert said in f"{caught.value.message} | {caught.value.hint}"


def test_nnodes_counts_after_the_filters():
    assert [label for label, *_ in chosen(exclude="a", nnodes=2)] == ["b", "n1"]


LABELS = ["a", "b", "n1", "n2", "n3", "nat:2201", "nat:2202", "[::1]:22", "idle"]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(LABELS), min_size=1, max_size=8, unique=True))
def test_folded_labels_work_as_filters_and_keep_the_order_of_the_file(labels):
    included = [label for label, *_ in chosen(include=fold_hosts(labels))]
    rest = [label for label, *_ in chosen(exclude=fold_hosts(labels))]
    assert included == [label for label in LABELS if label in labels]
    assert rest == [label for label in LABELS if label not in labels]
