"""The one decoder, for sittings, chat and labelling, and the plain way for students that it cannot take."""
