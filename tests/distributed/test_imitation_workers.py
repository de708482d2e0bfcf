import os
import time

import keras
import pytest

import keras_noisy as kn
from tests import helpers
from tests.agents.corridor import Corridor, data_of, student, to_goal

pytestmark = pytest.mark.grappler


@pytest.fixture(scope="module", autouse=True)
def _workers_can_import_the_tests():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(helpers.ROOT), prepend=os.pathsep)
        yield


def test_a_stuck_problem_holds_up_no_other_and_reports_late(local_ray, tmp_path):
    gate, caller = tmp_path / "gate", os.getpid()

    class Unregistered(keras.layers.Dense):
        pass

    def gated(observation, info):
        assert os.getpid() != caller
        while gate.exists():
            time.sleep(0.02)
        return to_goal(observation, info)

    def make():
        head = Unregistered(3, kernel_initializer="zeros")
        return student(keras.Sequential([keras.Input((2,)), head]))

    def steer(epoch, logs):
        """Blocks the slow teacher after the first epoch, and frees it after the fourth."""
        seen.append({name: entry["counts"][0] for name, entry in data_of(agent).items()})
        if epoch == 0:
            first_data.update(data_of(agent))
            gate.touch()
        elif epoch == 3:
            gate.unlink()
        agent.stop_training = seen[-1]["slow"] > 1

    agent, seen, first_data = make(), [], {}
    goals = {"slow": 2, "left": -2, "far": 3}
    trained = kn.agents.DQN(helpers.linear([0, 1, 0], inputs=2))
    trained.build_for(Corridor())
    teachers = {"slow": gated, "left": to_goal, "far": trained}
    problems = [kn.Problem(Corridor(goals[name]), teachers[name], name=name) for name in goals]
    callback = keras.callbacks.LambdaCallback(on_epoch_end=steer)
    workers = kn.distributed.Ray(2)
    logs = agent.fit(problems, epochs=500, workers=workers, callbacks=[callback], verbose=0).history
    assert seen[0] == {"slow": 1, "left": 1, "far": 1}
    assert seen[3]["slow"] == 1 and seen[3]["left"] > 2 and seen[-1]["slow"] > 1
    assert logs["success_rate/left"][-1] == 1  # So the workers got the new weights.

    local = make()
    problems[0] = kn.Problem(Corridor(2), to_goal, name="slow")
    local.fit(problems, epochs=1, verbose=0)
    helpers.assert_same(first_data, data_of(local))
