import threading
import time

from bids_app.core.runtime.threads import iter_in_threads, limit_threads


def test_iter_in_threads_preserves_order_with_bounded_look_ahead():
    started_items = []

    def record_item(item):
        started_items.append(item)
        time.sleep(0.002 * (item % 3 == 0))
        return item, threading.get_ident()

    with limit_threads(2):
        results = iter_in_threads(record_item, range(200))
        first_result = next(results)
        time.sleep(0.05)
        assert len(started_items) < 20
        items, thread_ids = zip(first_result, *results, strict=True)
    assert items == tuple(range(200))
    assert threading.get_ident() not in thread_ids
