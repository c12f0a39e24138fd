"""copies: what moved, and what is said where no transfer was recorded."""

from builder import Run


def test_copies(cpr):
    run = Run().copy(1, 10, 500, kinds=(1, 0, 2)).copy(2, 10, 300, kinds=(1, 0, 2)).copy(3, 0, 70, kinds=(2, 2, 1))
    run.copy(4, 5, 9, kinds=(8, 2, 2)).copy(5, 5, 1, kinds=(9, 0, 1)).memset(6, 5)
    assert cpr.rows("direction memory count bytes time_ns bytes_per_s", "copies", run) == [
        ("HtoD", "pageable", 2, 800, 20, 4e10),
        ("DtoH", "pinned", 1, 70, 0, None),
        ("DtoD", "device", 1, 9, 5, 1.8e9),
        ("HtoH", "pageable to pinned", 1, 1, 5, 2e8),
    ]
