"""Settings come from the environment; docs/hub.md lists them."""

from pathlib import Path

import environ

from webapp import home

env = environ.Env()
PACKAGE = Path(__file__).resolve().parent
ASSETS = PACKAGE if (PACKAGE / "templates").is_dir() else PACKAGE.parent  # a wheel, or a checkout
HOME = home.prepare()
MIB, GIB = 2**20, 2**30

SECRET_KEY = env.str("ROUNDHOUSE_SECRET_KEY", "") or home.secret_key(HOME)
DEBUG = env.bool("ROUNDHOUSE_DEBUG", False)
# A tunnel's name changes while the hub runs. Nothing is mailed, and no address earns trust, so the Host
# header only ever shapes the answer to the request that sent it.
ALLOWED_HOSTS = env.list("ROUNDHOUSE_ALLOWED_HOSTS", default=["*"])
SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
PUBLIC_URL = env.str("ROUNDHOUSE_PUBLIC_URL", "").rstrip("/")

LEASE_SECONDS = env.float("ROUNDHOUSE_LEASE_SECONDS", 60)
HEARTBEAT_SECONDS = min(5, LEASE_SECONDS / 8)
SWEEP_SECONDS = min(2, LEASE_SECONDS / 8)
SNAPSHOT_SECONDS = env.float("ROUNDHOUSE_SNAPSHOT_SECONDS", 60)  # left for one, before a cap or a time limit
KEEP_CHECKPOINTS = env.int("ROUNDHOUSE_KEEP_CHECKPOINTS", 3)
DEFAULT_STUDENT = env.str("ROUNDHOUSE_DEFAULT_STUDENT", "Qwen/Qwen3-1.7B")

MAX_DATASET_BYTES = env.int("ROUNDHOUSE_MAX_DATASET_BYTES", GIB)
MAX_FILE_BYTES = env.int("ROUNDHOUSE_MAX_FILE_BYTES", 64 * GIB)
MAX_BODY_BYTES = env.int("ROUNDHOUSE_MAX_BODY_BYTES", 16 * MIB)
MAX_SOCKET_MESSAGE_BYTES = env.int("ROUNDHOUSE_MAX_SOCKET_MESSAGE_BYTES", 512 * 1024)
MAX_LOG_LINE_BYTES = env.int("ROUNDHOUSE_MAX_LOG_LINE_BYTES", 8 * 1024)
MIN_FREE_DISK_BYTES = env.int("ROUNDHOUSE_HUB_MIN_FREE_DISK_MIB", 32) * MIB  # kept for the database
DATA_UPLOAD_MAX_MEMORY_SIZE = MAX_BODY_BYTES

INSTALLED_APPS = [
    "webapp",
    "webapp.accounts",
    "machines",
    "training",
    "unfold",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.humanize",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "ninja",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "webapp.middleware.StaticFiles",
    "webapp.middleware.Headers",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "webapp.middleware.Csrf",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "webapp.middleware.Refusals",
]
SILENCED_SYSTEM_CHECKS = ["security.W003"]  # it does not recognise a subclass of the CSRF middleware
ROOT_URLCONF = "webapp.urls"
ASGI_APPLICATION = "webapp.asgi.application"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [ASSETS / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
            "builtins": ["webapp.formats", "django.contrib.humanize.templatetags.humanize"],
        },
    }
]

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": HOME / "hub.sqlite3",
        "CONN_MAX_AGE": None,  # else every message on a socket opens the database anew
        "OPTIONS": {
            "transaction_mode": "IMMEDIATE",
            "timeout": 30,
            # FULL, because an event is acknowledged on commit and the machine then forgets it.
            "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL",
        },
    }
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
STORAGES = {
    "default": {"BACKEND": "machines.files.storage.DurableStorage", "OPTIONS": {"location": HOME / "files"}},
    "staticfiles": {"BACKEND": "django.contrib.staticfiles.storage.StaticFilesStorage"},
}
STATIC_URL = "/static/"
STATICFILES_DIRS = [ASSETS / "static"]
WHITENOISE_USE_FINDERS = True  # so that nothing has to be collected

CHANNEL_LAYERS = {"default": {"BACKEND": "webapp.server.layer.EmbeddedLayer"}}
CELERY_BROKER_URL = "memory://localhost/"
CELERY_BROKER_TRANSPORT_OPTIONS = {"polling_interval": 0.05}
CELERY_TASK_IGNORE_RESULT = True
CELERY_WORKER_PREFETCH_MULTIPLIER = 0
CELERY_WORKER_ENABLE_REMOTE_CONTROL = False
CELERY_BEAT_SCHEDULE = {
    "sweep": {"task": "machines.tasks.sweep", "schedule": SWEEP_SECONDS},
    "tidy": {"task": "machines.tasks.tidy", "schedule": 600},
}

AUTH_USER_MODEL = "accounts.User"
AUTHENTICATION_BACKENDS = ["django.contrib.auth.backends.ModelBackend", "sesame.backends.ModelBackend"]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
SESAME_ONE_TIME = True
SESAME_MAX_AGE = 24 * 3600
LOGIN_URL = LOGOUT_REDIRECT_URL = "sign-in"
LOGIN_REDIRECT_URL = "projects"
USE_I18N = False
TIME_ZONE = env.str("ROUNDHOUSE_TIME_ZONE", "UTC")

UNFOLD = {
    "SITE_TITLE": "Roundhouse",
    "SITE_HEADER": "Roundhouse",
    "SITE_ICON": f"{STATIC_URL}roundhouse/icon.svg",
    "SITE_FAVICONS": [{"rel": "icon", "href": f"{STATIC_URL}roundhouse/icon.svg"}],
    "SHOW_HISTORY": False,
}

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "masked": {"()": "webapp.accounts.secrets.MaskingFormatter", "fmt": "%(asctime)s %(message)s"}
    },
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "masked"}},
    "root": {"handlers": ["console"], "level": env.str("ROUNDHOUSE_LOG_LEVEL", "WARNING")},
    "loggers": {"django": {"handlers": [], "level": "ERROR"}},
}
