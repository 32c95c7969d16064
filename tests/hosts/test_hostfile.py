import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fanout.errors import UsageError
from fanout.hosts.host import Host
from fanout.hosts.hostfile import MAX_FILE_BYTES, parse_hostfile

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def parse(text):
    return parse_hostfile(text.encode(errors="surrogateescape"), "f")


def refusal(text):
    with pytest.raises(UsageError) as caught:
        parse(text)
    return f"{caught.value.message} | {caught.value.hint}"


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("b\na", [Host("b"), Host("a")]),
        ("b\na\nb\nb", [Host("b", slots=3), Host("a")]),
        ("a:2\na:3\na", [Host("a", slots=6)]),
        ("a user=u\nu@a", [Host("a", user="u", slots=2)]),
        ("a:4, b ,c,", [Host("a", slots=4), Host("b"), Host("c")]),
        ("u@n[1-2]:4", [Host("n1", user="u", slots=4), Host("n2", user="u", slots=4)]),
        ("a port=2201\na port=2202", [Host("a", port=2201), Host("a", port=2202)]),
        ("a:22 slots=4", [Host("a", port=22, slots=4)]),
        ("a:22 port=2222", [Host("a", port=2222, slots=22)]),
        ("a:128", [Host("a", slots=128)]),
        ("ssh://u@a:4", [Host("a", user="u", port=4)]),
        ("ssh:u@a", [Host("a", user="u")]),
        ("ssh:4", [Host("ssh", slots=4)]),
        ("u@corp.example@a", [Host("a", user="u@corp.example")]),
        ("2001:db8::1:4", [Host("2001:db8::1:4")]),
        ("u@[2001:db8::1]:4", [Host("2001:db8::1", user="u", slots=4)]),
        ("[fe80::1%eth0]:2222 slots=1", [Host("fe80::1%eth0", port=2222, slots=1)]),
        ("2001:db8::[1-2]", [Host("2001:db8::1"), Host("2001:db8::2")]),
        ("a addr=[2001:db8::1]", [Host("a", addr="2001:db8::1")]),
        ("a interface=192.0.2.0/24", [Host("a", interface="192.0.2.0/24")]),
        ("a count=2 max-slots=4 sockets=2", [Host("a", slots=2)]),
        ("a slots=4#four\nb#c", [Host("a", slots=4), Host("b")]),
        ("a /* x */ slots=2 /* y\nb\n*/ c // z", [Host("a", slots=2), Host("c")]),
        ("a workdir=//x/*y", [Host("a", workdir="//x/*y")]),
        ("a gpus=0, 2-3 slots=3", [Host("a", gpus="0, 2-3", slots=3)]),
        ("a ENV.Http_Proxy=x=y env.E=", [Host("a", env={"Http_Proxy": "x=y", "E": ""})]),
        ('a env.J={"k":1} env.Q=\'"$x\\\'"\'"', [Host("a", env={"J": '{"k":1}', "Q": "\"$x\\'"})]),
        ('a env.S=" x\u00a0# y" # z', [Host("a", env={"S": " x\u00a0# y"})]),
        ("a workdir=\u201c/my run\u201d", [Host("a", workdir="/my run")]),
        ("gpu\x1b[01;31m\x1b[K01\x1b[m", [Host("gpu01")]),
    ],
)
def test_lines(text, hosts):
    assert parse(text) == hosts


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("a:22", "'a port=22' (or ssh://a:22) for the port, or 'a slots=22'"),
        ("u@[::1]:2222", "'u@[::1] port=2222'"),
        ("a\x07:22", "'HOST port=22'"),
        ("a:222", "port=222"),
        ("a:8080", "port=8080"),
        ("a:2201 port=2202", "could be the SSH port"),
        ("a:4 slots=8", "both seem to give a count"),
        ("a:2222 slots=4 port=22", "'port' is given twice"),
        ("a:2222:4", "port=2222 slots=4"),
        ("a:", "after the colon of 'a'"),
        ("a:0", "'0' is not a whole number"),
        (":4", "no host name"),
        ("a slot=4", "Did you mean slots=?"),
        ("a GPU=0", "Did you mean gpus=?"),
        ("a np=4", "Did you mean slots=?"),
        ("a NCCL_DEBUG=INFO", "Did you mean env.NCCL_DEBUG=?"),
        ("a colour=red", "unknown key 'colour' | The keys are slots="),
        ("a slots=0", "from 1 to"),
        ("a slots=4.0", "'4.0' is not a whole number"),
        ("a slots=4,b slots=4", "a line each"),
        ("a slots=", "has no value"),
        ("a slots=2 cpu=4", "'slots' is given twice"),
        ("a slots=8 max_slots=4", "more than max_slots=4"),
        ("a slots=4 gpus=4", "Write gpus=0-3"),
        ("a port=65536", "from 1 to 65535"),
        ("a gpus=0,0", "gpus=: device 0 appears twice"),
        ("u@a user=v", "'user' is given twice"),
        ("a 4", "slots=4 for a count, or port=4"),
        ("a,4", "Give a count as"),
        ("a slots 4", "Write slots=VALUE"),
        ("a slots:4", "Write slots=VALUE"),
        ("192.0.2.1 a", "unexpected 'a' after '192.0.2.1'"),
        ("a workdir=/my run", "in quotes"),
        ("slots=4", "no host stands before 'slots='"),
        ("a env.A= slots=4", "unclear whether 'env.A' has a value"),
        ("a workdir=/run#2", "could start a comment"),
        ("a python='/x", "do not close"),
        ("a env.1=x", "does not name a variable"),
        ("a workdir=/caf\udce9", "not UTF-8"),
        ("a[1-2] addr=192.0.2.1", "one address to all"),
        ("-oProxyCommand=x", "starts with '-'"),
        ("- a", "starts with '-'"),
        ("a,-b", "starts with '-'"),
        ("u@-b", "starts with '-'"),
        ("a addr=-b", "starts with '-'"),
        ("-u@a", "starts with '-'"),
        ("a user=-u", "not a user name"),
        ("a$(id)", "not a host name"),
        ("a\x1bc", r"'a\x1bc' is not a host name"),
        ("g\u0440u01", "ASCII letters"),
        pytest.param("[" * 2_000_000, "more than 1,000,000 characters", id="endless line"),
        ("a;b", "Join hosts with commas"),
        ("a{1..4}", "gpu[01-04]"),
        ("a[01:04]", "gpu[01-04]"),
        ("a[1-4]!a2", "--exclude"),
        ("+n3", "relative names"),
        ("192.0.2.010", "without leading zeros"),
        ("192.0.2.1-4", "192.0.2.[1-4]"),
        ("[192.0.2.1:22]", "not an IPv6 address"),
        ("^other", "not listed"),
        ("/* a\nb", "never closed"),
        ("first slots=4", "listed twice with slots=, which may or may not add up (first on line 1)"),
        ("first slots=8", "different settings"),
        ("u@first", "different settings"),
        ("FIRST slots=4", "also spelt 'first'"),
        ("a[1-99999999999]", "more than 100,000 hosts"),
    ],
)
def test_a_bad_line_is_named_with_its_fix(line, said):
    error = refusal(f"first slots=4\r\n\r\n{line}\r\n")
    assert error.startswith("f:3: ")
    assert said in error


@pytest.mark.parametrize(
    "line", ["a env.K=hunter2#x", "a env.K='hunter2", "a env.K=x hunter2", "u:hunter2@a", "a KEY=hunter2"]
)
def test_errors_do_not_show_secrets(line):
    assert "hunter2" not in refusal(line)


@pytest.mark.parametrize("text", ["", "\ufeff", " \n# a\n", "a\n^a"])
def test_no_hosts(text):
    assert refusal(text).startswith("f names no hosts")


def test_json_is_named():
    assert refusal('[\n {"ssh": "a"}\n]').startswith("f is JSON")


def test_the_host_limit():
    assert len(parse("a[1-99999]\nb")) == 100_000
    assert refusal("a[1-99999]\nb\nc").startswith("f:3: the list names more than 100,000")
    assert refusal("a[1-60000]\n" * 100_000).startswith("f:2: the list names more than 100,000")


def test_a_line_for_each_core_is_not_a_host_for_each_line():
    hosts = parse("".join(f"n{node}\n" * 128 for node in range(800)))
    assert hosts == [Host(f"n{node}", slots=128) for node in range(800)]


def test_the_size_limit():
    largest = "a\n".ljust(MAX_FILE_BYTES, "#")
    assert parse(largest) == [Host("a")]
    assert refusal(largest + "#").startswith("f is larger than 10 MB")


values = st.text("ab #=/*'$\\\u00a0\u00e9,", max_size=8)
described_hosts = st.builds(
    Host,
    name=st.sampled_from(["gpu01", "b.example.com", "192.0.2.1", "2001:db8::1"]),
    user=st.none() | st.just("alice"),
    port=st.none() | st.integers(1, 65535),
    slots=st.none() | st.integers(1, 64),
    gpus=st.sampled_from([None, "0,2-3", "free:1", "none"]),
    servers=st.none() | st.integers(0, 4),
    workdir=st.none() | values.map("/{}".format),
    env=st.dictionaries(st.sampled_from(["A", "a", "Nccl_X"]), values),
)


@seeded
@given(st.lists(described_hosts, min_size=1, max_size=4, unique_by=lambda host: host.label), st.data())
def test_any_way_of_typing_and_saving_gives_the_same_hosts(hosts, data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    gap, equals = pick(" ", "\t", "\u00a0", " \u200b", "\u3000"), pick("=", " = ", "=\u00a0")
    case, line_end = pick(str.lower, str.upper, str.title), pick("\n", "\r\n", "\r", "\n\n")
    lines = []
    for host in hosts:
        keys = {case(key): getattr(host, key) for key in ("port", "slots", "gpus", "servers")}
        keys[case("workdir")] = host.workdir and f'"{host.workdir}"'
        keys |= {case("env.") + name: f'"{value}"' for name, value in host.env.items()}
        words = [f"{key}{equals}{value}" for key, value in keys.items() if value is not None]
        target = f"{host.user}@{host.name}" if host.user else host.name
        lines.append(pick("", gap) + gap.join([target, *words, pick("", "# it's", "// x", "/* x */")]))
    text = pick("", "\ufeff") + line_end.join(lines)
    assert parse_hostfile(text.encode(pick("utf-8", "utf-16-le", "utf-16-be")), "f") == hosts


fragments = st.sampled_from([*"a10:@[]-,=#'\"^ \n/*.%\x1b", "slots=", "port=", "gpus=", "env.A=", "::", "22"])


@seeded
@given(st.binary(max_size=30) | st.lists(fragments, max_size=12).map(lambda parts: "".join(parts).encode()))
def test_any_input_gives_hosts_or_a_printable_error(data):
    try:
        hosts = parse_hostfile(data, "f")
    except UsageError as error:
        assert error.message.startswith("f")
        assert (error.message + error.hint).isprintable()
    else:
        assert len({host.label for host in hosts}) == len(hosts) > 0
        assert not any(host.name.startswith("-") for host in hosts)
