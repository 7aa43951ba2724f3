"""The console, in Chromium."""

import base64
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from mutoscope.cli.output import with_time_left
from mutoscope.sequences import load_events
from samples import PHOTO, frames_of
from stacks import Stack

MARKUP = '<img src=x onerror="document.title=1"><b>' + "long" * 20
FLAGS = [
    "--disable-gpu", "--disable-quic", "--disable-background-networking",
    "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]  # fmt: skip
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    with Stack(folder / "data", "--regions", "eu,us", "--max-wait", "3600") as started:
        who = '"' + MARKUP.replace('"', '""') + '"'
        lines = [
            f"{who},2025-03-{d:02} 09:00,{['view', who][d % 2]},{2**60 + d}" for d in range(1, 10)
        ]
        (folder / "clicks.csv").write_text("\n".join(["user,time,action,item", *lines, ""]))
        load_events(
            [str(folder / "clicks.csv")], folder / "data/store", "clicks", user="user", time="time"
        )
        yield started


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        program = shutil.which("chromium") or shutil.which("google-chrome")
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@contextmanager
def opened(browser, stack, view, width=1280, key=None):
    """Afterwards: nothing came from elsewhere, no script failed, and no text became markup."""
    with browser.new_context(viewport={"width": width, "height": 800}) as context:
        page, urls, faults = context.new_page(), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.goto(f"{stack.url}/#{view}")
        page.get_by_label("API key").fill(key or stack.key)
        page.get_by_role("button", name="Sign in").click()
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert not faults and page.locator("img[src=x], b").count() == 0
        assert all(url.startswith((stack.url, f"blob:{stack.url}", "data:")) for url in urls)


@pytest.mark.parametrize("width", [1280, 360])
def test_a_dropped_photo_becomes_a_video_that_plays_and_saves(browser, stack, width):
    with opened(browser, stack, "try", width) as page:
        page.get_by_role("button", name="Animate").click()
        expect(page.get_by_role("alert")).to_contain_text("Choose a photo")
        dropped = page.evaluate_handle(
            """(data) => {
                const transfer = new DataTransfer();
                const bytes = Uint8Array.from(atob(data), (c) => c.charCodeAt(0));
                transfer.items.add(new File([bytes], "cat.jpg"));
                return transfer;
            }""",
            base64.b64encode(PHOTO.read_bytes()).decode(),
        )
        page.dispatch_event("#drop", "drop", {"dataTransfer": dropped})
        expect(page.locator("#preview")).to_be_visible()
        page.get_by_role("button", name="ripple like water").click()
        page.get_by_label("Seed").fill(str(2**62 + 1))
        page.get_by_text("Model and parameters").click()
        page.get_by_label("seconds").fill("0.25")
        page.get_by_role("button", name="Animate").click()
        expect(page.locator("video")).to_have_js_property("videoWidth", 32)
        expect(page.locator("video")).to_have_js_property("paused", False)
        with page.expect_download() as saving:
            page.get_by_role("link", name="Save").click()
        assert saving.value.suggested_filename == f"cat-{2**62 + 1}.mp4"
        assert len(frames_of(saving.value.path().read_bytes())) == 2
    job = stack.call("GET", "/v1/animations").json()["jobs"][0]
    assert (job["prompt"], job["params"]) == ("ripple like water", {"seconds": 0.25})


def test_the_console_and_the_command_line_word_the_time_left_alike(browser, stack):
    wording = {
        None: "", 0.2: ", about 1 s left", 7.6: ", about 8 s left", 43: ", about 45 s left",
        58: ", about 1 min left", 130: ", about 2 min left", 9000: ", about 2.5 h left",
    }  # fmt: skip
    script = """async (remaining_s) =>
        (await import("./console/dom.js")).describeProgress({ stage: "sample", remaining_s })"""
    with opened(browser, stack, "try") as page:
        for left_s, words in wording.items():
            assert page.evaluate(script, left_s) == f"sample{words}"
            assert with_time_left("sample", left_s) == f"sample{words}"


def test_progress_shows_and_cancel_ends_the_job(browser, stack):
    blockers = [stack.background(params={"seconds": 600}) for _ in range(2)]
    for job_id in blockers:
        stack.until(job_id, "running")
    with opened(browser, stack, "try") as page:
        page.get_by_label("Photo", exact=True).set_input_files(PHOTO)
        page.get_by_role("button", name="Animate").click()
        expect(page.get_by_role("status")).to_have_text("waiting for a worker")
        page.get_by_role("button", name="Cancel").click()
        expect(page.get_by_role("alert")).to_contain_text("cancelled")
        page.get_by_role("link", name="Jobs").click()
        expect(page.locator("#job-list summary .pill").first).to_have_text("cancelled")
        for row, job_id in zip((2, 1), blockers, strict=True):
            page.locator("#job-list summary").nth(row).click()
            expect(page.locator("#job-list details").nth(row)).to_contain_text("min left")
            page.locator("#job-list details").nth(row).get_by_role("button", name="Cancel").click()
            stack.until(job_id, "cancelled")


@pytest.mark.parametrize("width", [1280, 360])
def test_the_fleet_view_follows_the_fleet(browser, stack, width):
    with opened(browser, stack, "fleet", width) as page:
        expect(page.locator(".region h2")).to_have_text(["eu", "us"])
        expect(page.locator(".worker")).to_have_text(["idle", "idle"])
        stack.command("drain", "eu")
        try:
            expect(page.locator("#flows title")).to_have_text(["eu to us: 100%", "us to us: 100%"])
            with stack.post({"Accept": "text/event-stream"}, True, params={"seconds": 600}):
                expect(page.locator(".worker")).to_have_text(["idle", "busy"])
            assert stack.post().ok
            expect(page.locator("#figures strong").nth(1)).to_contain_text("s")
        finally:
            stack.command("drain", "eu", "--undo")


@pytest.mark.parametrize("width", [1280, 360])
def test_a_job_has_a_waterfall_and_its_prompt_and_id_stay_text(browser, stack, width):
    job_id = stack.background(prompt=MARKUP, job_id=MARKUP, seed=1, params={"seconds": 0.5})
    record = stack.until(job_id, "succeeded")
    with opened(browser, stack, "jobs", width) as page:
        page.get_by_label("Job id").fill(MARKUP)
        page.keyboard.press("Enter")
        expect(page.locator("#job-list summary .prompt")).to_have_text([MARKUP])
        page.locator("#job-list summary").click()
        expect(page.locator("dd").first).to_have_text(MARKUP)
        expect(page.locator("dt:text-is('quality') + dd")).to_have_text("best")
        bar = page.locator("details .waterfall i[title^=wait_around]")
        share = record["timings"]["wait_around_s"] / record["timings"]["total_s"]
        drawn = bar.bounding_box()["width"] / bar.locator("..").bounding_box()["width"]
        assert drawn == pytest.approx(share, abs=0.03)
        page.get_by_role("button", name="Play").click()
        expect(page.locator("details video")).to_have_js_property("videoWidth", 32)


@pytest.mark.parametrize("width", [1280, 360])
def test_a_users_timeline_shows_every_event(browser, stack, width):
    with opened(browser, stack, "sequences", width) as page:
        expect(page.locator("#tables h2")).to_have_text("clicks")
        page.get_by_label("User").fill(MARKUP)
        page.get_by_role("button", name="Show").click()
        expect(page.locator("#timeline tr")).to_have_count(10)
        latest = ["2025-03-09T09:00:00Z", MARKUP, str(2**60 + 9)]
        expect(page.locator("#timeline tr").nth(1).locator("td")).to_have_text(latest)
        expect(page.locator("#timeline path.line")).to_have_count(2)


def test_a_wrong_key_is_asked_for_again_and_a_teams_key_sees_no_fleet(browser, stack):
    with opened(browser, stack, "try", key="wrong") as page:
        expect(page.get_by_role("alert")).to_contain_text("unknown")
        page.get_by_label("API key").fill(stack.new_caller().key)
        page.keyboard.press("Enter")
        page.get_by_role("link", name="Fleet").click()
        expect(page.get_by_role("alert")).to_contain_text("operator")
        page.get_by_role("link", name="Jobs").click()
        expect(page.locator("#job-list")).to_have_text("No job matches.")


def test_a_job_can_name_its_aspect_ratio_and_seconds_and_shows_what_was_made(browser, stack):
    with opened(browser, stack, "try") as page:
        expect(page.get_by_label("Length")).to_have_attribute("placeholder", "2")
        page.get_by_label("Photo").set_input_files(PHOTO)
        for label, text in (("Size", "64"), ("Aspect ratio", "2:1"), ("or frames", "9")):
            page.get_by_label(label).fill(text)
        page.get_by_label("Length").fill("0.5")  # in place of the frames
        page.get_by_text("Model and parameters").click()
        page.get_by_label("noise").select_option("true")
        page.get_by_role("button", name="Animate").click()
        expect(page.locator("#result")).to_contain_text("64 \u00d7 32, 12 frames at 24 fps")
