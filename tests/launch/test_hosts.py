import pytest

from distrt_launch._errors import LaunchError
from distrt_launch._hosts import assign_ranks, parse_hosts, read_hostfile


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_host_files_as_people_type_them(tmp_path, encoding, newline):
    lines = [
        "# salle à manger",
        "",
        "a:2",
        "  b.example\tslots=3   # new",
        "c slots = 1 max_slots=8",
        "10.0.0.4 : 2 ",
        "e",
        "e",
        "f 4",
        "g",
    ]
    (tmp_path / "hosts").write_bytes(newline.join(lines).encode(encoding))
    expected = {"a": 2, "b.example": 3, "c": 1, "10.0.0.4": 2, "e": 2, "f": 4, "g": None}
    assert read_hostfile(tmp_path / "hosts") == expected


@pytest.mark.parametrize("line", ["b:two", "b:-1", "b:0", "b slots=", "b c", "-oOption", "b;c"])
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "hosts").write_text(f"a:2\n{line}\n")
    with pytest.raises(LaunchError, match="hosts, line 2"):
        read_hostfile(tmp_path / "hosts")


@pytest.mark.parametrize(
    ("hosts", "ranks", "expected"),
    [
        ("a:2, b:3,", None, {"a": 2, "b": 3}),
        ("a:2,b:3,c:1", 3, {"a": 2, "b": 1}),
        ("a,b", None, {"a": 1, "b": 1}),
        ("a,b", 5, {"a": 3, "b": 2}),
        ("a,b", 1, {"a": 1}),
    ],
)
def test_ranks_are_assigned_in_order(hosts, ranks, expected):
    assert assign_ranks(parse_hosts(hosts), ranks) == expected


def test_too_few_hosts_or_slots():
    with pytest.raises(LaunchError, match="names no host"):
        parse_hosts(" ,")
    with pytest.raises(LaunchError, match="5 ranks, but the hosts have 4 slots"):
        assign_ranks(parse_hosts("a:2,b:2"), 5)
