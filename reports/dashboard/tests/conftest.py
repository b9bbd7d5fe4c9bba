from collections.abc import Iterator

import pytest
from browser import Browser


@pytest.fixture(scope="session")
def chromium() -> Iterator[Browser]:
    browser = Browser()
    yield browser
    browser.driver.quit()


@pytest.fixture
def browser(chromium: Browser) -> Iterator[Browser]:
    yield chromium
    assert chromium.errors() == []
    assert chromium.requests() == [chromium.driver.current_url.split("#")[0]]
