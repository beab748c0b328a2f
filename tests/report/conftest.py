import os
import shutil

import pytest
from selenium import webdriver

OFFLINE = "--disable-background-networking --disable-component-update --disable-quic --disable-sync --no-first-run"


@pytest.fixture(scope="session")
def chromium(tmp_path_factory):
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        (pytest.fail if os.environ.get("REQUIRE_CHROMIUM") else pytest.skip)("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = ["--headless", "--disable-gpu", *OFFLINE.split(), f"--user-data-dir={tmp_path_factory.mktemp('profile')}"]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):  # Chromium refuses to sandbox root
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium


class Page:
    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)"
        return [" ".join(text.split()) for text in self.run(script, selector)]

    def count(self, selector):
        return self.run("return document.querySelectorAll(arguments[0]).length", selector)


@pytest.fixture
def show(chromium, tmp_path):
    def show(html, scheme="light", width=1200):
        (file := tmp_path / "page.html").write_text(html, "utf-8")
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        chromium.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        preference = {"name": "prefers-color-scheme", "value": scheme}
        chromium.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [preference]})
        chromium.get(file.as_uri())
        return Page(chromium)

    yield show
    # A request or a script would be refused by the page's policy, and logged.
    assert chromium.get_log("browser") == []
