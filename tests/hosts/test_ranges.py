import pytest
from ClusterShell.NodeSet import NodeSet, RangeSet
from hypothesis import given, settings
from hypothesis import strategies as st

from fanout.errors import UsageError
from fanout.hosts.ranges import expand_hosts, fold_hosts, fold_numbers, parse_numbers

seeded = settings(derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("gpu[01-03],login", "gpu01 gpu02 gpu03 login"),
        ("z,n[7,1-2],a", "z n7 n1 n2 a"),
        ("n[9-10]-ib", "n9-ib n10-ib"),
        ("n[099-100]", "n099 n100"),
        ("n[1,01]", "n1 n01"),
        ("a,a", "a a"),
        ("10.0.0.[1-2]:2222", "10.0.0.1:2222 10.0.0.2:2222"),
        ("10.0.0.1:[2222-2223]", "10.0.0.1:2222 10.0.0.1:2223"),
        ("[::1]:[22-23]", "[::1]:22 [::1]:23"),
        ("[::1]:22,[::2]:22", "[::1]:22 [::2]:22"),
        ("r1n[1-2],r2n[1-2]", "r1n1 r1n2 r2n1 r2n2"),
    ],
)
def test_both_ways(text, names):
    assert expand_hosts(text) == names.split()
    assert fold_hosts(names.split()) == text


@pytest.mark.parametrize(
    ("text", "names"),
    [("r[2,1]n[1-2]", "r2n1 r2n2 r1n1 r1n2"), ("n[1-5/2]", "n1 n3 n5"), ("a , n[1, 3],", "a n1 n3")],
)
def test_other_spellings(text, names):
    assert expand_hosts(text) == names.split()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "empty name"),
        ("a,,b", "empty name"),
        ("n[1-4", "unmatched bracket"),
        ("n1]", "unmatched bracket"),
        ("n[[1]]", "unmatched bracket"),
        ("n[]", "not a number"),
        ("n[a-c]", "not a number"),
        ("n[4-1]", "backwards"),
        ("n[1-4/0]", "step of zero"),
        ("n[1-04]", "pads"),
        ("n[0-100000]", "more than 100,000"),
        ("n[1-999999999999999999]", "more than 100,000"),
        ("n[1-9999][1-9999][1-9999]", "more than 100,000"),
        ("a[1-60000],b[1-60000]", "more than 100,000"),
        pytest.param(f"n[1-{'9' * 5000}]", "not a number", id="endless number"),
        pytest.param("n" * 5000 + "[1-99999]", "too long", id="endless name"),
    ],
)
def test_bad_ranges(text, said):
    with pytest.raises(UsageError, match=said):
        expand_hosts(text)


def test_the_largest_list():
    names = expand_hosts("gpu[000001-100000]")
    assert len(names) == 100_000
    assert fold_hosts(names) == "gpu[000001-100000]"


@st.composite
def spans(draw):
    width = draw(st.sampled_from([1, 3]))
    first = draw(st.integers(0, 120))
    last = first + draw(st.integers(0, 6))
    return f"{first:0{width}}-{last:0{width}}" + draw(st.sampled_from(["", "", "/2"]))


brackets = st.lists(spans(), min_size=1, max_size=3).map(lambda items: f"[{','.join(items)}]")
pieces = st.tuples(st.sampled_from(["gpu", "r-", "n.x"]), brackets).map("".join)
patterns = st.lists(st.lists(pieces, min_size=1, max_size=2).map("".join), min_size=1, max_size=3)


@seeded
@given(patterns.map(",".join))
def test_clustershell_agrees(text):
    names = expand_hosts(text)
    assert set(names) == set(NodeSet(text))
    assert set(NodeSet(fold_hosts(names))) == set(names)


@seeded
@given(
    st.lists(
        st.tuples(st.sampled_from(["", "[::1]:"]), st.text("a019.:", min_size=1, max_size=3)).map("".join),
        min_size=1,
    )
)
def test_folding_keeps_every_name_in_its_place(names):
    assert expand_hosts(fold_hosts(iter(names))) == names


def test_numbers():
    assert parse_numbers("9,0, 4-7") == [9, 0, 4, 5, 6, 7]
    assert fold_numbers([9, 0, 4, 5, 6, 7]) == "9,0,4-7"
    assert fold_numbers([]) == fold_hosts([]) == ""


@pytest.mark.parametrize("text", ["", "1,", "-1", "1.5", "7-4", "\u00b2", "0-999999999999"])
def test_bad_numbers(text):
    with pytest.raises(UsageError):
        parse_numbers(text)


@seeded
@given(st.lists(st.integers(0, 12), min_size=1))
def test_numbers_round_trip(numbers):
    text = fold_numbers(numbers)
    assert parse_numbers(text) == numbers
    assert set(RangeSet(text).intiter()) == set(numbers)
