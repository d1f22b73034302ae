from typing import Any

from django import forms
from django.contrib.auth import forms as stock

from webapp.accounts import signing_in
from webapp.accounts.models import User

PASSWORD_RULE = "At least 8 characters, and not a common password."


class SignInForm(stock.AuthenticationForm):
    error_messages = stock.AuthenticationForm.error_messages | {
        "invalid_login": "The username or the password is wrong. Capitals count in both."
    }

    def clean(self) -> dict[str, Any]:
        if self.errors or self.request is None:
            return self.cleaned_data
        with signing_in.password_try(signing_in.allowance(self.request, self.cleaned_data["username"])):
            return super().clean()


class NewAccountForm(stock.UserCreationForm):
    class Meta:
        model = User
        fields = ["username"]
        field_classes = {"username": stock.UsernameField}
        help_texts = {"username": "Letters, digits and @ . + - _"}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["password1"].help_text, self.fields["password2"].help_text = PASSWORD_RULE, ""


class PasswordForm(stock.PasswordChangeForm):
    def __init__(self, user: User, *args: Any, **kwargs: Any) -> None:
        super().__init__(user, *args, **kwargs)
        self.fields["new_password1"].help_text, self.fields["new_password2"].help_text = PASSWORD_RULE, ""
        if not user.has_usable_password():  # they came in by a link
            del self.fields["old_password"]

    def clean_old_password(self) -> str:
        with signing_in.password_try(f"session {self.user.pk}"):
            return super().clean_old_password()


class TokenForm(forms.Form):
    name = forms.CharField(label="New token's name", max_length=100, initial="command line")


class InvitationForm(forms.Form):
    note = forms.CharField(label="Whom it is for", max_length=100)
