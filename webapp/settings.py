"""Settings come from the environment; docs/hub.md lists them."""

from pathlib import Path
from typing import Any

import environ
from django.core.exceptions import ImproperlyConfigured

from webapp import home

env = environ.Env()
PACKAGE = Path(__file__).resolve().parent
ASSETS = PACKAGE if (PACKAGE / "templates").is_dir() else PACKAGE.parent  # a wheel, or a checkout
HOME = home.prepare()
MIB, GIB = 2**20, 2**30

SECRET_KEY = env.str(home.KEY_VARIABLE, "") or home.secret_key(HOME)
DEBUG = env.bool("ROUNDHOUSE_DEBUG", False)
# A tunnel's name changes while the hub runs. Nothing is mailed, and no address earns trust, so the Host
# header only ever shapes the answer to the request that sent it.
ALLOWED_HOSTS = env.list("ROUNDHOUSE_ALLOWED_HOSTS", default=["*"])
SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
PUBLIC_URL = env.str("ROUNDHOUSE_PUBLIC_URL", "").rstrip("/")
if env.bool("ROUNDHOUSE_HTTPS_ONLY", False):
    SECURE_SSL_REDIRECT = SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = True
    SECURE_SSL_HOST = PUBLIC_URL.partition("https://")[2] or None
    # These use no cookies, so probes, commands and machines on the hub's own computer need no TLS.
    SECURE_REDIRECT_EXEMPT = [r"^(healthz|api/v1/|v1/|join/)"]
    SECURE_HSTS_SECONDS = 365 * 24 * 3600
    SECURE_HSTS_INCLUDE_SUBDOMAINS = SECURE_HSTS_PRELOAD = True

LEASE_SECONDS = env.float("ROUNDHOUSE_LEASE_SECONDS", 60)
HEARTBEAT_SECONDS = min(5, LEASE_SECONDS / 8)
SWEEP_SECONDS = min(2, LEASE_SECONDS / 8)
SNAPSHOT_SECONDS = env.float("ROUNDHOUSE_SNAPSHOT_SECONDS", 60)  # left for one, before a cap or a time limit
KEEP_CHECKPOINTS = env.int("ROUNDHOUSE_KEEP_CHECKPOINTS", 3)
KEEP_EXPORT_DAYS = env.float("ROUNDHOUSE_KEEP_EXPORT_DAYS", 30)  # a merged GGUF that is unused and not live
KEEP_LOG_DAYS = env.float("ROUNDHOUSE_KEEP_LOG_DAYS", 180)  # after a job's end; 0 is for ever
WAITING_NOTICE_SECONDS = env.float("ROUNDHOUSE_WAITING_NOTICE_SECONDS", 600)  # of a round without a machine
DEFAULT_STUDENT = env.str("ROUNDHOUSE_DEFAULT_STUDENT", "Qwen/Qwen3-1.7B")

KAGGLE_URL = env.str("ROUNDHOUSE_KAGGLE_URL", "https://api.kaggle.com")
LAUNCH_DAILY_HOURS = env.float("ROUNDHOUSE_LAUNCH_DAILY_HOURS", 8)  # until an owner sets their own
CALL_SECONDS = env.float("ROUNDHOUSE_CALL_SECONDS", 180)  # for the whole of one call to an endpoint
ADAPTER_SECONDS = env.float("ROUNDHOUSE_ADAPTER_SECONDS", 30)  # after which a teacher is asked instead
RECORD_SECONDS: float = 1  # between writes of what /v1/ has served; with 0, each request writes its own
LAUNCH_JOIN_SECONDS = env.float("ROUNDHOUSE_LAUNCH_JOIN_SECONDS", 1200)
LAUNCH_LOOK_SECONDS = LEASE_SECONDS / 2  # between looks at a launch on its platform

MAX_DATASET_BYTES = env.int("ROUNDHOUSE_MAX_DATASET_BYTES", GIB)
MAX_FILE_BYTES = env.int("ROUNDHOUSE_MAX_FILE_BYTES", 64 * GIB)
MAX_BODY_BYTES = env.int("ROUNDHOUSE_MAX_BODY_BYTES", 16 * MIB)
MAX_SOCKET_MESSAGE_BYTES = env.int("ROUNDHOUSE_MAX_SOCKET_MESSAGE_BYTES", 512 * 1024)
MAX_LOG_LINE_BYTES = env.int("ROUNDHOUSE_MAX_LOG_LINE_BYTES", 8 * 1024)
MAX_LOG_BYTES = max(env.int("ROUNDHOUSE_MAX_LOG_BYTES", 64 * MIB), 64 * 1024)  # of one job
MIN_FREE_DISK_BYTES = env.int("ROUNDHOUSE_HUB_MIN_FREE_DISK_MIB", 32) * MIB  # kept for the database
MAX_NESTING = env.int("ROUNDHOUSE_MAX_NESTING", 64)
QUOTA_GIB = env.float("ROUNDHOUSE_QUOTA_GIB", 200)  # for each owner, unless staff set another; 0 is no limit
SIGN_IN_TRIES = env.int("ROUNDHOUSE_SIGN_IN_TRIES", 10)  # wrong passwords for a name in 15 minutes
JOIN_TRIES = env.int("ROUNDHOUSE_JOIN_TRIES", 30)  # unknown join codes in 15 minutes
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
    "webapp.submissions.ActOnce",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "webapp.middleware.Arrivals",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "webapp.refusals.Refusals",
]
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
                "webapp.refusals.typed",
            ],
            "builtins": ["webapp.formats", "django.contrib.humanize.templatetags.humanize"],
        },
    }
]

DATABASE_URL, REDIS_URL = env.str("DATABASE_URL", ""), env.str("REDIS_URL", "")
S3_BUCKET = env.str("ROUNDHOUSE_S3_BUCKET", "")

DATABASES: dict[str, dict[str, Any]] = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": HOME / "hub.sqlite3",
        "CONN_MAX_AGE": None,  # else every message on a socket opens the database anew
        "OPTIONS": {
            "transaction_mode": "IMMEDIATE",
            "timeout": 30,
            # FULL, because an event is acknowledged on commit and the machine then forgets it.
            "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; "
            f"PRAGMA journal_size_limit={8 * MIB}",
        },
    }
}
if DATABASE_URL:
    if not DATABASE_URL.startswith(("postgres://", "postgresql://")):
        raise ImproperlyConfigured("DATABASE_URL must begin with postgresql://. Leave it out for SQLite.")
    DATABASES["default"] = env.db_url_config(DATABASE_URL, engine="webapp.postgres")
    DATABASES["default"]["OPTIONS"] = {
        "connect_timeout": 5,
        "tcp_user_timeout": 30_000,  # milliseconds, for a server that vanishes without closing
        **DATABASES["default"].get("OPTIONS", {}),
        "pool": {
            "min_size": 2,
            "max_size": env.int("ROUNDHOUSE_DATABASE_CONNECTIONS", 20),
            "timeout": 10,
            "reconnect_timeout": 4,  # then it starts afresh, or its pauses would grow with the outage
        },
    }
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
STORAGES = {
    "default": {"BACKEND": "machines.files.storage.DurableStorage", "OPTIONS": {"location": HOME / "files"}},
    "staticfiles": {"BACKEND": "django.contrib.staticfiles.storage.StaticFilesStorage"},
}
if S3_BUCKET:  # boto3 finds the address and the credentials in its own usual places
    STORAGES["default"] = {
        "BACKEND": "machines.files.s3.BucketStorage",
        "OPTIONS": {"bucket_name": S3_BUCKET, "location": env.str("ROUNDHOUSE_S3_PREFIX", "").strip("/")},
    }
STATIC_URL = "/static/"
STATICFILES_DIRS = [ASSETS / "static"]
WHITENOISE_USE_FINDERS = True  # so that nothing has to be collected

CHANNEL_LAYERS: dict[str, dict[str, Any]] = {"default": {"BACKEND": "webapp.server.layer.EmbeddedLayer"}}
CELERY_BROKER_URL = "memory://localhost/"
CELERY_BROKER_TRANSPORT_OPTIONS: dict[str, float] = {"polling_interval": 0.05}
if REDIS_URL:
    if not REDIS_URL.startswith(("redis://", "rediss://")):
        raise ImproperlyConfigured("REDIS_URL must begin with redis:// or rediss://.")
    CHANNEL_LAYERS["default"] = {"BACKEND": "webapp.server.layer.RedisLayer", "CONFIG": {"url": REDIS_URL}}
    CELERY_BROKER_URL = REDIS_URL
    CACHES = {  # for the rate limits of apps, which every web process counts
        "default": {
            "BACKEND": "django.core.cache.backends.redis.RedisCache",
            "LOCATION": REDIS_URL,
            "OPTIONS": {"socket_connect_timeout": 0.5, "socket_timeout": 0.5},
        }
    }
    # A request must not wait for Redis: the sweep finds whatever was not sent.
    CELERY_BROKER_TRANSPORT_OPTIONS = {"max_retries": 0, "socket_connect_timeout": 2, "socket_timeout": 5}
    CELERY_TASK_PUBLISH_RETRY_POLICY = {"max_retries": 1, "interval_start": 0}
CELERY_BROKER_CONNECTION_MAX_RETRIES = None
CELERY_BROKER_CONNECTION_RETRY_ON_STARTUP = True
CELERY_TASK_IGNORE_RESULT = True
CELERY_WORKER_PREFETCH_MULTIPLIER = 0
CELERY_WORKER_ENABLE_REMOTE_CONTROL = False
CELERY_WORKER_HIJACK_ROOT_LOGGER = CELERY_WORKER_REDIRECT_STDOUTS = False  # ours masks secrets
CELERY_BEAT_SCHEDULER = "celery.beat:Scheduler"  # the default one writes a file into the working directory
CELERY_BEAT_SCHEDULE = {
    # They expire, so that a worker which comes back does not meet a pile of them.
    name: {"task": f"machines.tasks.{name}", "schedule": seconds, "options": {"expires": max(seconds, 30)}}
    for name, seconds in {"sweep": SWEEP_SECONDS, "tidy": 600, "tidy_deeply": 3600}.items()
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
NINJA_PAGINATION_PER_PAGE, NINJA_PAGINATION_MAX_LIMIT = 50, 500
NINJA_PAGINATION_CLASS = "webapp.paging.Bounded"
USE_I18N = False
TIME_ZONE = env.str("ROUNDHOUSE_TIME_ZONE", "UTC")

UNFOLD = {
    "SITE_TITLE": "Roundhouse",
    "SITE_HEADER": "Roundhouse",
    "SITE_ICON": f"{STATIC_URL}roundhouse/icon.svg",
    "SITE_FAVICONS": [{"rel": "icon", "href": f"{STATIC_URL}roundhouse/icon.svg"}],
    "SHOW_HISTORY": False,
    "STYLES": [f"{STATIC_URL}roundhouse/admin.css"],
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
