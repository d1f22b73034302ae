"""What a person does in a browser before anything else."""

from playwright.sync_api import expect

PASSWORD = "a long walk to the yard"


def create_first_account(page, hub, name="ada"):
    page.goto(hub.setup_link)
    page.get_by_label("Username").fill(name)
    page.get_by_label("Password", exact=True).fill(PASSWORD)
    page.get_by_label("Password confirmation").fill(PASSWORD)
    page.get_by_role("button", name="Create the account").click()
    expect(page.get_by_role("link", name=f"Account of {name}")).to_be_visible()


def sign_in(page, hub, name):
    page.goto(hub.url)
    page.get_by_label("Username").fill(name)
    page.get_by_label("Password").fill(PASSWORD)
    page.get_by_role("button", name="Sign in").click()
