from bids_app.group.outputs import escape_file_name


def test_escape_file_name_keeps_long_names_short_and_distinct():
    names = {escape_file_name("Прогрессирующий надъядерный паралич синдром " + suffix) for suffix in "12"}
    assert len(names) == 2
    assert all(len(name.encode()) <= 100 for name in names)
