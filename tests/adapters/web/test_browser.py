"""The console's page in headless Chromium, at a desktop's and a tablet's width. Screenshots go to outputs/."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import lerobot_policy_gpl as gpl
from gpl.inference.episode import Episode
from gpl.outcomes.store import OutcomeStore
from gpl.task import TASK
from lerobot_policy_gpl.dataset import load_table
from lerobot_policy_gpl.web.players import DatasetPlayer
from support.console import ADDRESS_MARKER, WAIT_TIMEOUT_SECONDS, run_fleet, run_player, run_simulator
from support.constants import CAMERA, REPOSITORY_ROOT
from support.files import copy_directory, edit_json
from support.processes import build_command
from support.served_episodes import build_request, open_client
from support.servers import LOOPBACK_HOST, TOKEN, find_free_port, run_until_listening

pytestmark = pytest.mark.browser

SCREENSHOT_DIRECTORY = REPOSITORY_ROOT / "outputs" / "screenshots"
DEVICES = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "tablet": {"viewport": {"width": 768, "height": 1024}, "has_touch": True, "is_mobile": True},
}
SLOW_FPS = 0.01  # An episode takes one step when it starts, and then waits for the operator.
MARKUP = '<img src="x" id="injected">'


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    assert executable, "These tests need chromium on PATH."
    expect.set_options(timeout=WAIT_TIMEOUT_SECONDS * 1000 / 3)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--no-proxy-server"])


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@contextmanager
def open_page(browser, device, url):
    """Yield the console's page, and check that it raised no error and loaded nothing from another host."""
    errors = []
    request_urls = []
    with browser.new_context(**DEVICES[device]) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: request_urls.append(request.url))
        page.goto(url)
        yield page
    assert [error for error in errors if not error.startswith("WebSocket connection")] == []
    assert all(request_url.startswith((url, "data:")) for request_url in request_urls)


def save_screenshot(page, device, name):
    assert page.evaluate("document.documentElement.scrollWidth") == DEVICES[device]["viewport"]["width"]
    page.screenshot(path=SCREENSHOT_DIRECTORY / f"{name}-{device}.png")


def press_button(page, name):
    page.get_by_role("button", name=re.compile(f"^{name}")).click()


def type_request(page, text):
    page.get_by_label("Request").fill(text)
    press_button(page, "Steer")


def expect_phase(page, phase, progress=""):
    expect(page.locator("#progress")).to_contain_text(progress)
    expect(page.locator("#phase")).to_have_text(phase)


def expect_mode(page, mode):
    expect(page.locator("#modes .selected b")).to_have_text(mode)
    expect(page.locator(".markers .selected").first).to_have_attribute("data-mode", mode)


def expect_outcomes(page, outcomes):
    """Check the outcomes of the past episodes, oldest first."""
    expect(page.locator("#episodes [aria-pressed=true]")).to_have_text(outcomes[::-1])


def locate_cube(make_env, mode):
    """Return the true position of a cube in the scene of seed 0, as fractions of the image's width and height."""
    with make_env() as env:
        observation, _ = env.reset(seed=0)
        (position,) = env.unwrapped.project_plans(env.unwrapped.plan(mode)[None])
    return (position + 0.5) / observation[CAMERA].shape[1::-1]


def click_image(page, fractions):
    image = page.locator("#cameras img")
    bounds = image.bounding_box()
    image.click(position={"x": fractions[0] * bounds["width"], "y": fractions[1] * bounds["height"]})


def locate_ring(page):
    """Return the center of the selected plan's marker, in the units of `locate_cube`."""
    image = page.locator("#cameras img").bounding_box()
    ring = page.locator(".markers .selected").first.bounding_box()
    return [
        (ring[axis] + ring[size] / 2 - image[axis]) / image[size] for axis, size in [("x", "width"), ("y", "height")]
    ]


def test_click_text_and_mode_buttons_steer(browser, device, agent, make_env, tmp_path):
    with (
        run_simulator(agent, make_env, tmp_path / "outcomes.db") as (url, store),
        open_page(browser, device, url) as page,
    ):
        expect_phase(page, "Ready")
        expect(page.locator(".markers .label")).to_have_count(2)
        for mode in ("left", "right"):
            page.locator("#modes button", has_text=mode).click()
            expect_mode(page, mode)
        press_button(page, "Clear")
        expect(page.locator("#active-request")).to_be_hidden()
        type_request(page, "not right")  # Typing it must not trigger a key's command.
        expect_mode(page, "left")

        click_image(page, (0.02, 0.02))
        expect(page.locator("#notice")).to_contain_text("pixel")
        expect(page.locator("#request-text")).to_have_text("not right")
        save_screenshot(page, device, "refusal")
        cube_position = locate_cube(make_env, "right")
        click_image(page, cube_position)
        expect_mode(page, "right")
        expect(page.locator("#notice")).to_be_hidden()
        np.testing.assert_allclose(locate_ring(page), cube_position, atol=0.06)

        press_button(page, "Start")
        expect_outcomes(page, ["success"])
        assert store.get_plan(1)["executed"] == "right"


def test_buttons_and_keys_start_stop_score_and_correct(browser, device, agent, make_env, tmp_path):
    outcomes = []
    with (
        run_simulator(agent, make_env, tmp_path / "outcomes.db", SLOW_FPS) as (url, store),
        open_page(browser, device, url) as page,
    ):
        expect_phase(page, "Ready")
        expect(page.locator("#success")).to_be_disabled()
        is_keyboard = device == "desktop"
        keys = {"Start": "Enter", "Stop": "Escape", "Success": "s", "Failure": "f", "Void": "v"}

        def use_control(name):
            return page.keyboard.press(keys[name]) if is_keyboard else press_button(page, name)

        for number, outcome in enumerate(["success", "failure", "void"], start=1):
            expect_phase(page, "Ready", f"Episode {number},")
            use_control("Start")
            expect_phase(page, "Running")
            page.keyboard.press("Alt+f")  # a browser's shortcut
            use_control("Stop")
            expect_phase(page, "Stopped")
            use_control(outcome.capitalize())
            outcomes.append(outcome)
            expect_outcomes(page, outcomes)

        corrections = ["void", "success", "failure"]
        for number, outcome in enumerate(corrections, start=1):
            page.locator(f"#episodes [data-number='{number}']").get_by_role("button", name=outcome).click()
        expect_outcomes(page, corrections)
        assert [(row["score"], row["void"]) for row in store.query_plans()[:3]] == [(1, 1), (1, 0), (0, 0)]


def test_page_shows_learning_and_reconnects_after_a_kill(browser, run, tmp_path):
    outcomes_path = tmp_path / "outcomes.db"
    options = ("--task=support.envs:LeftFailsEnv", "--replan=meta", f"--outcomes={outcomes_path}")
    command = build_command("gpl", "console", run, *options, f"--port={find_free_port()}")
    with (
        run_until_listening(command, ADDRESS_MARKER) as server,
        open_page(browser, "desktop", server.address) as desktop,
        open_page(browser, "tablet", server.address) as tablet,
    ):
        desktop.locator("#modes button", has_text="left").click()
        press_button(tablet, "Run continuously")
        expect(desktop.locator("#verdict")).to_contain_text("right is winning")
        desktop.keyboard.press("Escape")
        expect(tablet.locator("#start")).to_be_enabled()
        expect(tablet.locator("#modes li", has_text="left")).to_contain_text("mean 0")
        outcomes = desktop.locator("#episodes [aria-pressed=true]").all_text_contents()[::-1]

        server.process.kill()
        for page in (desktop, tablet):
            expect(page.locator("#connection")).to_contain_text("Disconnected")
            expect(page.locator("#start")).to_be_disabled()
        save_screenshot(desktop, "desktop", "disconnected")
        with run_until_listening(command, ADDRESS_MARKER) as restarted_server:
            for device, page in {"desktop": desktop, "tablet": tablet}.items():
                expect_phase(page, "Ready", "Episode 1,")
                expect(page.locator("#verdict")).to_contain_text("right is winning")
                save_screenshot(page, device, "simulator")
            press_button(tablet, "Start")
            expect_phase(desktop, "Ready", "Episode 2,")
            restarted_server.process.terminate()
            assert restarted_server.process.wait(WAIT_TIMEOUT_SECONDS) == 0
            assert "Traceback" not in restarted_server.read_log()
    with OutcomeStore(outcomes_path) as store:
        scores = [row["score"] for row in store.query_plans() if row["score"] is not None]
    assert len(scores) > len(outcomes) > 0
    assert scores[: len(outcomes)] == [outcome == "success" for outcome in outcomes]


def test_dataset_is_stepped_through_played_and_steered(browser, device, agent, tiny_dataset):
    table = load_table(tiny_dataset, agent.fitted.manifest.config)
    player = DatasetPlayer(agent.variant(replan="meta"), "demos", table, seed=0)
    with run_player(player) as url, open_page(browser, device, url) as page:
        expect_phase(page, "Ready", "Frame 1 of")
        expect(page.locator("#outcome-buttons")).to_be_hidden()
        press_button(page, "Next frame")
        expect_phase(page, "Ready", "Frame 2 of")
        page.keyboard.press("ArrowRight")
        expect_phase(page, "Ready", "Frame 3 of")
        press_button(page, "Previous frame")
        expect_phase(page, "Ready", "Frame 2 of")
        page.keyboard.press("ArrowLeft")
        expect_phase(page, "Ready", "Frame 1 of")
        page.get_by_label("Frame", exact=True).fill("5")
        expect_phase(page, "Ready", "Frame 6 of")

        first_image = page.locator("#cameras img").get_attribute("src")
        page.get_by_label("Recording").select_option("Episode 2")
        frame_count = table.ends[2] - table.starts[2]
        expect_phase(page, "Ready", f"Frame 1 of {frame_count}")
        assert page.locator("#cameras img").get_attribute("src") != first_image
        for mode in ("right", "left"):
            type_request(page, mode)
            expect_mode(page, mode)
        press_button(page, "Start")
        expect_phase(page, "Stopped", f"Frame {frame_count} of {frame_count}")
        expect(page.locator("#latest-decision")).to_contain_text("execute")
        save_screenshot(page, device, "dataset")


def test_fleet_needs_the_token_and_shows_names_as_text(browser, device, run, make_observation, tmp_path, monkeypatch):
    marked_run = copy_directory(run, tmp_path / "run")
    edit_json(
        marked_run / "run.json", lambda manifest: manifest["plans"].update(modes=[MARKUP, "right"], tasks=[MARKUP])
    )
    monkeypatch.setenv("GPL_TOKEN", TOKEN)
    monkeypatch.setattr(Episode, "alarm_step", property(lambda episode: 0 if episode.mode == MARKUP else None))
    observation = make_observation() | {TASK: ""}
    with (
        ThreadPoolExecutor(1) as pool,
        run_fleet(gpl.load(marked_run), tmp_path / "outcomes.db") as (address, url, _),
        open_page(browser, device, url) as page,
        open_client(address) as send_first_request,
    ):
        for token, expected_error in [("an-incorrect-token", ""), (TOKEN, "That token is incorrect.")]:
            expect(page.locator("#login")).to_be_visible()
            expect(page.locator("#login-error")).to_have_text(expected_error)
            page.get_by_label("token").fill(token)
            press_button(page, "Connect")
        expect(page.locator("#no-robot")).to_be_visible()

        first_request = build_request(observation, episode=0, request="right")
        send_first_request(first_request)
        expect_mode(page, "right")
        with open_client(address) as send_second_request:
            send_second_request(build_request(observation, episode=0, request="not right"))
            expect(page.locator("#robots option").last).to_contain_text("(alarm)")
            page.get_by_label("Robot").select_option(index=1)
            expect_mode(page, MARKUP)
            expect(page.locator("#task")).to_have_text(MARKUP)
            expect(page.locator("#alarm")).to_be_visible()
            press_button(page, "Failure")
            expect(page.locator("#episodes .mode")).to_have_text([MARKUP])
            expect(page.locator("#verdict")).to_contain_text(MARKUP)
            expect(page.locator("#injected")).to_have_count(0)
            save_screenshot(page, device, "fleet")
        expect(page.locator("#notice")).to_contain_text("has disconnected")

        press_button(page, "Stop")
        expect_phase(page, "Stopped")
        reply_future = pool.submit(send_first_request, first_request)
        page.reload()  # The token is kept, and so is the stop.
        expect_phase(page, "Stopped")
        assert not reply_future.done()
        press_button(page, "Start")
        assert "actions" in reply_future.result(WAIT_TIMEOUT_SECONDS)


def test_another_page_can_neither_connect_nor_embed_the_console(browser, agent, make_env, tmp_path):
    connect_script = """url => new Promise(resolve => {
        const socket = new WebSocket(url.replace("http", "ws") + "/socket");
        socket.onopen = () => resolve(true);
        socket.onerror = () => resolve(false);
    })"""
    other_server = ThreadingHTTPServer((LOOPBACK_HOST, 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    with (
        other_server,
        ThreadPoolExecutor(1) as pool,
        run_simulator(agent, make_env, tmp_path / "outcomes.db") as (url, _),
        browser.new_context() as context,
    ):
        (tmp_path / "index.html").write_text(f'<iframe src="{url}"></iframe>')
        pool.submit(other_server.serve_forever)
        try:
            page = context.new_page()
            page.goto(f"http://{LOOPBACK_HOST}:{other_server.server_port}")
        finally:
            other_server.shutdown()
        assert not page.evaluate(connect_script, url)
        expect(page.frame_locator("iframe").locator("#main")).to_have_count(0)
        page.goto(url)
        assert page.evaluate(connect_script, url)
