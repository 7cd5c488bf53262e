"""Runs a module's tests concurrently, because they spend most of their time waiting for timeouts."""

from concurrent.futures import ThreadPoolExecutor
from functools import wraps

import pytest

from .cluster_fixture import ClusterFixture

MAX_CONCURRENT_TESTS = 4


def run_concurrently(test):
    """Decorates a test that takes only `cluster` and parameters. It runs in a pool, and pytest awaits its result."""

    @wraps(test)
    def wait_for_result(cluster, **_):
        cluster.result()

    return wait_for_result


@pytest.fixture(scope="module")
def futures_by_item(request, tmp_path_factory):
    def run_test(item, directory):
        with ClusterFixture(directory) as cluster:
            item.function.__wrapped__(cluster, **(item.callspec.params if hasattr(item, "callspec") else {}))

    items = [item for item in request.session.items if item.module is request.module and "cluster" in item.fixturenames]
    pool = ThreadPoolExecutor(MAX_CONCURRENT_TESTS)
    yield {item: pool.submit(run_test, item, tmp_path_factory.mktemp("cluster")) for item in items}
    pool.shutdown(cancel_futures=True)


@pytest.fixture
def cluster(request, futures_by_item):
    return futures_by_item[request.node]
