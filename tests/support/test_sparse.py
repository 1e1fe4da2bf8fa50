from bento.support.sparse import PAGE, copy_file, data_ranges


def test_a_copy_is_equal_and_holds_only_the_pages_with_data(tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    with source.open("wb") as file:
        file.write(b"a" + bytes(3 << 20) + b"b" * PAGE)
        file.truncate((8 << 20) + 5)
    copy.write_bytes(b"old" * PAGE)
    copy_file(source, copy)
    assert copy.read_bytes() == source.read_bytes()
    with copy.open("rb") as file:
        assert sum(map(len, data_ranges(file.fileno()))) == 3 * PAGE
