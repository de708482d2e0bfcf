"""Which worker gets which request of a round, and who is waited for. No agent is needed."""

from types import SimpleNamespace

from keras_noisy.acting import League
from keras_noisy.distributed import Replica, Rounds
from tests.distributed.in_process import InProcess


class Echo:
    def run(self, request):
        return [request]


class Lagging(InProcess):
    """The request "slow" is answered last, and only to a caller that waits for it."""

    def submit(self, worker, parameters, request):
        super().submit(worker, parameters, request)
        self.workers[worker] = SimpleNamespace(run=lambda _, request: [(request, worker)])

    def fast_workers(self):
        return [worker for worker, call in self.waiting.items() if b"slow" not in call]

    def wait(self):
        return self.answer([*self.fast_workers(), *self.waiting][0])

    def poll(self, seconds):
        return self.wait() if self.fast_workers() else None


def answers_of(workers, *rounds):
    answers = []
    source = Rounds(
        workers=workers,
        replica=Replica(policy=None, strategies=[], weights=[], league=League(None)),
        open_task=Echo,
        next_requests=lambda: {name: name for name in rounds[len(answers)]},
        is_last_round=lambda: len(answers) == len(rounds) - 1,
    )
    source.share_parameters = lambda: None
    for _ in rounds:
        source.collect(1, 0)
        answers.append(source.take())
    assert not workers.waiting
    return answers


def test_only_the_first_and_the_last_round_wait_for_a_late_worker():
    fast, slow = ("fast", 0), ("slow", 1)
    answers = answers_of(Lagging(2), *[["fast", "slow"]] * 4)
    assert answers == [[fast, slow], [fast], [fast], [fast, slow, slow]]


def test_a_name_goes_back_to_its_worker():
    first, second = answers_of(Lagging(2), ["a", "b"], ["b", "a"])
    assert dict(first) == dict(second) == {"a": 0, "b": 1}


def test_a_lost_request_is_sent_again():
    [answers] = answers_of(Lagging(2, lose={1}), ["a", "b", "c"])
    assert sorted(name for name, _ in answers) == ["a", "b", "c"]
