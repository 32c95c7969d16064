import pytest

from fanout.errors import UsageError
from fanout.hosts.devices import DeviceChoice, parse_device_choice

UUID = "5c1f09ab-0000-4000-8000-00000000000a"


@pytest.mark.parametrize(
    ("text", "choice"),
    [
        ("all", DeviceChoice(None, None)),
        (" None ", DeviceChoice((), None)),
        ("free:2", DeviceChoice(None, 2)),
        ("7, 0,02-03", DeviceChoice(("7", "0", "2", "3"))),
        (f"1,gpu-{UUID.upper()},MIG-{UUID}", DeviceChoice(("1", f"GPU-{UUID}", f"MIG-{UUID}"))),
        (f"MIG-GPU-{UUID}/1/0,GPU-77aa", DeviceChoice((f"MIG-GPU-{UUID}/1/0", "GPU-77aa"))),
    ],
)
def test_choices(text, choice):
    assert parse_device_choice(text) == choice


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (" ", "empty"),
        ("0,,1", "not a device"),
        ("0-2,01", "device 1 appears twice"),
        (f"GPU-{UUID},gpu-{UUID}", "twice"),
        ("7-4", "backwards"),
        ("0-5000", "highest device id"),
        ("0-99999999999", "more than"),
        ("free", "needs a count"),
        ("free:0", "needs a count"),
        ("free:2,3", "needs a count"),
        ("all,1", "'all' in 'all,1' is not a device"),
        ("-1", "not a device"),
        ("cuda:0", "not a device"),
        ("GPU-", "not a device"),
    ],
)
def test_bad_choices(text, said):
    with pytest.raises(UsageError, match=said):
        parse_device_choice(text)
