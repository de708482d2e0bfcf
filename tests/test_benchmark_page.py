import json

import pytest

from benchmarks import page


def test_the_page_shows_what_is_recorded():
    text = page.PAGE.read_text("utf-8")
    assert len(page.BLOCK.findall(text)) == text.count("<!-- end -->") > 0
    assert page.filled(text) == text, "Run `python benchmarks/page.py`."


def test_a_table_has_the_default_runs_of_its_agents_and_tasks_in_the_order_of_seeds():
    rows = [
        (["sac", "", "Hopper-v5", 1000, 102], 3000.4, 30),
        (["sac", "", "Hopper-v5", 1000, 100], -1.5, 10),
        (["sac", "", "Hopper-v5", 1000, 101], 25.0, 11),
        (["sac", "tau=1", "Hopper-v5", 1000, 100], 7.0, 1),
        (["td3", "", "Hopper-v5", 1000, 100], 7.0, 1),
        (["sac", "", "Pendulum-v1", 1000, 100], 7.0, 1),
    ]
    lines = [json.dumps({"run": run, "return": value, "cpu": cpu}) for run, value, cpu in rows]
    assert page.runs_table("sac on Hopper-v5", lines).splitlines()[2:] == [
        "| Hopper-v5 | SAC | 1,000 | −1.50; 25; 3,000 | 25 | 11 |"
    ]


def test_a_grid_has_a_row_for_each_agent_and_refuses_to_mix_lengths():
    rows = [
        (["ppo", "", "Stock", 200, 101], 1.1),
        (["ppo", "", "Stock", 200, 100], 0.9),
        (["dqn", "", "Queue", 60, 100], 1.0),
    ]
    lines = [json.dumps({"run": run, "return": value}) for run, value in rows]
    assert page.grid_table("dqn ppo on Queue Stock", lines).splitlines() == [
        "| Agent | Queue | Stock |",
        "| --- | --- | --- |",
        "| DQN | 1.00 |  |",
        "| PPO |  | 0.90; 1.10 |",
    ]
    lines.append(json.dumps({"run": ["ppo", "", "Stock", 100, 100], "return": 0.5}))
    with pytest.raises(ValueError, match="several lengths"):
        page.grid_table("ppo on Stock", lines)
