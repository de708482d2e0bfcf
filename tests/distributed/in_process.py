"""A stand-in for Ray, whose workers live in this process. Everything still goes by pickle."""

import contextlib
import pickle

import cloudpickle

import keras_noisy as kn
from keras_noisy.distributed._pool import Reply
from keras_noisy.distributed._shipping import pack


class InProcess(kn.distributed.Ray):
    """Answers calls in the order given. The calls numbered in `lose` kill their worker.

    Attributes:
        recipe: The bytes that a worker is made from.
        workers: The workers that have started, by index.
        requests: Each request that was answered or lost.
    """

    def __init__(self, num_workers, lose=()):
        super().__init__(num_workers)
        self.lose = lose
        self.workers = {}
        self.waiting = {}
        self.requests = []

    @contextlib.contextmanager
    def open_pool(self, make_worker):
        self.recipe = pack(make_worker, cloudpickle)
        yield self

    @property
    def idle(self):
        return [worker for worker in range(self.num_workers) if worker not in self.waiting]

    def share(self, value):
        return value

    def submit(self, worker, *arguments):
        assert worker in self.idle
        self.waiting[worker] = pickle.dumps(arguments)

    def wait(self):
        return self.answer(next(iter(self.waiting)))

    def poll(self, seconds):
        return self.wait()

    def answer(self, worker):
        parameters, request = pickle.loads(self.waiting.pop(worker))
        self.requests.append(request)
        if len(self.requests) in self.lose:
            self.workers.pop(worker, None)
            return Reply(worker, None, lost=True)
        if worker not in self.workers:
            self.workers[worker] = pickle.loads(self.recipe)()
        value = self.workers[worker].run(parameters, request)
        return Reply(worker, pickle.loads(pickle.dumps(value)))
