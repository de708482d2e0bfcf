import os
import time

import pytest

import keras_noisy as kn
from keras_noisy.distributed import _pool


class Worker:
    def __init__(self, index):
        self.index, self.calls = index, 0

    def count(self):
        self.calls += 1
        return self.index, self.calls, os.getpid()

    def block(self):
        time.sleep(600)

    def fail(self):
        raise KeyError("no such door")

    def die(self):
        os._exit(1)


def test_a_pool_from_start_to_end(local_ray, monkeypatch):
    with kn.distributed.Ray(2)._pool(Worker) as pool:
        pool.submit(0, "block")
        for calls in (1, 2):
            pool.submit(1, "count")
            assert pool.wait().value[:2] == (1, calls)
        pool.submit(1, "fail")
        with pytest.raises(KeyError, match=r"(?s)in fail.*no such door"):
            pool.wait()
        pool.submit(1, "die")
        with pytest.warns(RuntimeWarning, match="Worker 1 died"):
            assert pool.wait() == (1, None, True)
        assert pool.idle == [1]
        pool.submit(1, "count")
        assert pool.wait().value[:2] == (1, 1)
        monkeypatch.setattr(_pool, "_MOST_DEATHS", 1)
        pool.submit(1, "die")
        with pytest.raises(RuntimeError, match="times in a row"):
            pool.wait()
    assert local_ray.is_initialized()
