"""Reading the page, and peers to show on it."""

import asyncio
import contextlib

from tests.support.group import full


def tile(page, label):
    return page.locator(f"#tiles dt:text-is('{label}') + dd")


def column(page, number):
    return page.locator(f"#peers td:nth-child({number})")


def legend(page, chart):
    return page.locator(f"#{chart} .legend li")


async def log_in(page, token):
    await page.get_by_label("needs a token").fill(token)
    await page.keyboard.press("Enter")


async def spills_sideways(page):
    return await page.evaluate("document.documentElement.scrollWidth > innerWidth")


@contextlib.asynccontextmanager
async def training(peers, slow):
    """Steps go on, in which the peer `slow` hands in a second after the others."""
    going = True

    async def hand_in(peer):
        await asyncio.sleep(peer is slow)
        await peer.aggregate(full(4, 1))

    async def train():
        while going:
            await asyncio.gather(*map(hand_in, peers))

    task = asyncio.create_task(train())
    try:
        yield
    finally:
        going = False
        await task
