"""The vla-eval protocol, against a server thread on loopback."""

from vla_eval.protocol.messages import Message, MessageType, pack_message, unpack_message

from gpl.task import STATE, TASK
from lerobot_policy_gpl.dataset import LeRobotDemos
from lerobot_policy_gpl.dataset.recorder import EpisodeRecorder
from lerobot_policy_gpl.deployment_recorder import DeploymentRecorder
from lerobot_policy_gpl.serving.vla_eval import VlaEvalSession
from support.constants import CAMERA
from support.servers import open_connection, run_server_thread

REPLY_TIMEOUT_SECONDS = 30


def send_message(connection, message_type, payload):
    connection.send(pack_message(Message(message_type, payload, seq=7)))


def request_reply(connection, message_type, payload):
    send_message(connection, message_type, payload)
    return unpack_message(connection.recv(REPLY_TIMEOUT_SECONDS))


def test_episode_gets_one_action_for_each_observation_and_is_recorded(agent, make_observation, tmp_path):
    observation = make_observation()
    payload = {
        "images": {"agentview": observation[CAMERA]},
        "states": observation[STATE],
        "task_description": observation[TASK],
    }
    with (
        agent.adapting(tmp_path / "outcomes.db") as store,
        EpisodeRecorder(tmp_path / "rollouts", agent, fps=10) as recorder,
        run_server_thread(agent, VlaEvalSession, recorder=DeploymentRecorder(recorder)) as address,
        open_connection(address) as connection,
    ):
        assert request_reply(connection, MessageType.HELLO, {}).payload["model_server"] == "GPL"
        send_message(connection, MessageType.EPISODE_START, {})
        for _ in range(3):
            reply = request_reply(connection, MessageType.OBSERVATION, payload)
            assert reply.seq == 7
            assert reply.payload["actions"].shape == (5,)
        send_message(connection, MessageType.EPISODE_END, {"metrics": {"success": True}})

        reply = request_reply(connection, MessageType.OBSERVATION, payload)
        assert reply.type is MessageType.ERROR
        assert "outside an episode" in reply.payload["error"]
        assert [row["score"] for row in store.query_plans()] == [1]
    assert LeRobotDemos(tmp_path / "rollouts").get_column("outcome").tolist() == ["success"] * 3
