from django import forms
from django.contrib import admin
from unfold.admin import ModelAdmin

from nodeagent.protocol.errors import Refusal
from training.models.notifications import AllowedService, Destination
from training.notifications import services


class AllowedServiceForm(forms.ModelForm):
    def clean_address(self) -> str:
        address = self.cleaned_data["address"].lower()
        try:
            services.check_address(address)
        except Refusal as refusal:
            raise forms.ValidationError(str(refusal)) from refusal
        return address


@admin.register(AllowedService)
class AllowedServiceAdmin(ModelAdmin):
    form = AllowedServiceForm
    list_display = ["address", "destinations"]

    def destinations(self, service: AllowedService) -> int:
        return Destination.objects.filter(service=service.address).count()
