"""axe's verdict on a page that is open in Playwright."""

from axe_playwright_python.base import AXE_SCRIPT

# Only colours differ in the dark, so that look is at them alone.
SCHEMES = {"dark": {"runOnly": ["color-contrast", "link-in-text-block"]}, "light": {}}
RUN = "options => axe.run({resultTypes: ['violations'], ...options}).then(results => results.violations)"


def serious_faults(page):
    page.evaluate(AXE_SCRIPT)
    faults = []
    for scheme, options in SCHEMES.items():
        page.emulate_media(color_scheme=scheme)
        faults += [
            f"{page.url} ({scheme}): {each['help']}: {each['nodes'][0]['html'][:200]}"
            for each in page.evaluate(RUN, options)
            if each["impact"] in ("serious", "critical")
        ]
    return faults
