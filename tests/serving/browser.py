"""Chromium, driving the page."""

import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver.chrome.service import Service

from tests.commands import wait_for

# Without these it calls its maker's servers.
_QUIET = "background-networking", "component-update", "sync", "quic", "gpu"


class Page:
    def __init__(self, driver):
        self.driver = driver

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(x => x.textContent)"
        return self.driver.execute_script(script, selector)

    def fill(self, **values):
        for name, value in values.items():
            field = self.find(f"#{name.replace('_', '-')}")
            if field.tag_name != "select":
                field.clear()
            field.send_keys(str(value))

    def send(self, prompt, **values):
        self.fill(prompt=prompt, **values)
        self.find("#send").click()
        wait_for(self.find("#send").is_enabled)

    def view(self, name):
        self.find(f"[data-view={name}]").click()
        wait_for(lambda: not self.find("#view").text.startswith("Working"), pause=0.1)

    @property
    def overflows(self):
        script = "const x = document.documentElement; return x.scrollWidth > x.clientWidth"
        return self.driver.execute_script(script)


@contextmanager
def opened(url, width, height=800):
    browser, driver_path = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver_path):
        pytest.skip("It needs chromium and chromedriver.")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    flags = ["headless", "no-first-run", "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags += [f"disable-{x}" for x in _QUIET] + ["no-sandbox"] * (os.geteuid() == 0)
    for flag in flags:
        options.add_argument(f"--{flag}")
    options.add_experimental_option(
        "mobileEmulation", {"deviceMetrics": {"width": width, "height": height, "touch": False}}
    )
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, Service(driver_path)) as driver:
        driver.get(url)
        yield Page(driver)
