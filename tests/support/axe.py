"""axe's verdict on a page that is open in Playwright."""

from axe_playwright_python.sync_playwright import Axe


def serious_faults(page):
    """In light and dark. Only colours differ between them, so the second look is at contrast alone."""
    faults = []
    for scheme, rules in (("light", {}), ("dark", {"runOnly": ["color-contrast", "link-in-text-block"]})):
        page.emulate_media(color_scheme=scheme)
        found = Axe().run(page, options={"resultTypes": ["violations"], **rules}).response["violations"]
        faults += [
            f"{page.url} ({scheme}): {each['help']}: {each['nodes'][0]['html'][:200]}"
            for each in found
            if each["impact"] in ("serious", "critical")
        ]
    return faults
