"""Who may use each route. The walk fails on one that is not listed here."""

from tests.support.filled import PROJECT

IN, OUT, ABSENT, FORBIDDEN = "let in", "asked to sign in", 404, 403
VISITORS = ("anonymous", "machine", "outsider", "owner", "staff")


def rule(*outcomes, viewer=None, editor=None):
    """Members meet what an outsider does, unless it says otherwise. Only the editor has the requests."""
    found = dict(zip(VISITORS, outcomes, strict=True))
    return found | {"viewer": viewer or found["outsider"], "editor": editor or found["outsider"]}


def shared(viewer, editor):
    return rule(OUT, OUT, ABSENT, IN, IN, viewer=viewer, editor=editor)


ANYONE = rule(IN, IN, IN, IN, IN)
SIGNED_IN = rule(OUT, OUT, IN, IN, IN)
OWNER_AND_STAFF = rule(OUT, OUT, ABSENT, IN, IN)
OWNER_ALONE = rule(OUT, OUT, ABSENT, IN, ABSENT)
STAFF = rule(OUT, OUT, FORBIDDEN, FORBIDDEN, IN)
STAFF_DECIDE = rule(OUT, OUT, ABSENT, FORBIDDEN, IN, viewer=FORBIDDEN, editor=FORBIDDEN)
MEMBERS, EDITORS, NO_MEMBERS = shared(IN, IN), shared(FORBIDDEN, IN), shared(FORBIDDEN, FORBIDDEN)
# The first is for a GET, and the second for any other method.
EDITORS_CHANGE, OWNERS_CHANGE = (MEMBERS, EDITORS), (MEMBERS, NO_MEMBERS)
ONE_REQUEST = shared(ABSENT, IN)
MACHINE = rule(OUT, IN, OUT, OUT, OUT)
ADMIN = rule(OUT, OUT, OUT, OUT, IN)


def under(prefix, rules):
    return {prefix + route: rule for rule, routes in rules for route in routes.split()}


PAGES = [
    (ANYONE, "healthz sign-in/ sign-out/ join/<secret> roundhouse_nodeagent-1-py3-none-any.whl"),
    (rule(*[ABSENT] * 5), "setup/<secret>/ invitation/<secret>/"),  # without the secret
    (rule(*[FORBIDDEN] * 5), "sign-in/link/"),
    (SIGNED_IN, "account/ account/password/ machines/ datasets/ rounds/new/ trials/new/ notifications/"),
    (OWNER_ALONE, "notifications/<pk>/test/ notifications/<pk>/remove/"),
    (SIGNED_IN, "endpoints/ projects/serve/"),
    (OWNER_ALONE, "endpoints/<endpoint>/test/ endpoints/<endpoint>/remove/"),
    (SIGNED_IN, "launches/ launches/start/ platforms/ platforms/<service>/ platforms/<service>/forget/"),
    (STAFF, "invitations/ invitations/<pk>/revoke/ public-url/"),
    (STAFF_DECIDE, "projects/<pk>/rollback/"),
    (
        OWNER_AND_STAFF,
        """
        account/tokens/<pk>/revoke/ join-codes/<pk>/revoke/
        machines/<pk>/ machines/<pk>/pause/ machines/<pk>/devices/<key>/ machines/<pk>/revoke/
        machines/<pk>/price/ machines/<pk>/time-limit/ machines/<pk>/share/ launches/<pk>/stop/
        machines/<pk>/check/ checks/<pk>/cancel/
        app-tokens/<pk>/revoke/
        """,
    ),
    (
        EDITORS_CHANGE,
        """
        datasets/<pk>/rows/ datasets/<pk>/rows/<row>/ sittings/<pk>/choose/<other>/
        projects/<pk>/ projects/<pk>/exam/ projects/<pk>/exams/ projects/<pk>/playground/ trials/<pk>/
        sittings/<pk>/ rounds/<pk>/ rounds/<pk>/promotion/ rounds/<pk>/card.md rounds/<pk>/config.toml
        rounds/<pk>/<action>/ exports/<pk>/remove/
        """,
    ),
    (
        OWNERS_CHANGE,
        """
        datasets/<pk>/ datasets/<pk>/change/ datasets/<pk>/labelling/
        projects/<pk>/serving/ projects/<pk>/serving/stop/ projects/<pk>/shape/ projects/<pk>/tokens/
        projects/<pk>/route/ projects/<pk>/schedule/ projects/<pk>/members/
        """,
    ),
    (NO_MEMBERS, "datasets/<pk>/label/ datasets/<pk>/preview/"),
    (MEMBERS, "rounds/compare/"),
    (EDITORS, "projects/<pk>/requests/ projects/<pk>/requests/change/"),
    (ONE_REQUEST, "requests/<pk>/"),
]
API = [
    (ANYONE, "docs openapi.json node/register"),
    (SIGNED_IN, "me join-codes machines datasets projects rounds trials scripts"),
    (SIGNED_IN, "launches credentials credentials/<service> budget endpoints"),
    (OWNER_ALONE, "endpoints/<endpoint> endpoints/<endpoint>/test"),
    (rule(OUT, IN, IN, IN, IN), "uploads"),
    (rule(OUT, ABSENT, ABSENT, IN, ABSENT), "uploads/<pk>"),
    (STAFF_DECIDE, "rounds/<pk>/promote projects/<owner>/<name>/rollback"),
    (
        MACHINE,
        """
        node/agent.zip node/script node/log node/attempt node/attempt/files/<pk> node/attempt/report
        node/attempt/checkpoints node/attempt/checkpoints/<step> node/attempt/events
        """,
    ),
    (
        OWNER_AND_STAFF,
        """
        join-codes/<pk> machines/<pk> machines/<pk>/log machines/<pk>/pause machines/<pk>/devices/<key>
        machines/<pk>/revoke launches/<pk> launches/<pk>/stop
        machines/<pk>/check checks/<pk> checks/<pk>/cancel
        app-tokens/<pk>
        """,
    ),
    (
        EDITORS_CHANGE,
        """
        datasets/<pk>/download datasets/<pk>/left-out datasets/<pk>/rows datasets/<pk>/edit
        datasets/<pk>/changes datasets/<pk>/check
        projects/<owner>/<name> projects/<owner>/<name>/live projects/<owner>/<name>/refresh-exam
        projects/<owner>/<name>/scorer projects/<owner>/<name>/exams projects/<owner>/<name>/guards/<guard>
        projects/<owner>/<name>/exams/<version>/download projects/<owner>/<name>/exams/<version>/use
        trials/<pk> trials/<pk>/train trials/<pk>/cancel sittings/<pk> sittings/<pk>/answers
        rounds/<pk> rounds/<pk>/stop rounds/<pk>/cancel rounds/<pk>/resume rounds/<pk>/widen
        rounds/<pk>/examine rounds/<pk>/log rounds/<pk>/log.txt rounds/<pk>/chart rounds/<pk>/gate
        rounds/<pk>/request rounds/<pk>/exports rounds/<pk>/files/<kind> rounds/<pk>/download exports/<pk>
        rounds/<pk>/card rounds/<pk>/config rounds/compare
        """,
    ),
    (
        OWNERS_CHANGE,
        """
        datasets/<pk> datasets/<pk>/mapping datasets/<pk>/confirm datasets/<pk>/label datasets/<pk>/stop
        datasets/<pk>/resume projects/<owner>/<name>/serving projects/<owner>/<name>/shape
        projects/<owner>/<name>/schedule projects/<owner>/<name>/members rounds/<pk>/material
        """,
    ),
    (NO_MEMBERS, "projects/<owner>/<name>/tokens"),
    (
        EDITORS,
        """
        projects/<owner>/<name>/requests projects/<owner>/<name>/requests/delete
        projects/<owner>/<name>/requests/accept projects/<owner>/<name>/requests/reject
        projects/<owner>/<name>/requests/dataset
        """,
    ),
    (ONE_REQUEST, "requests/<pk>/feedback"),
    ((MEMBERS, NO_MEMBERS | {"staff": FORBIDDEN}), "rounds/<pk>/publications"),
]
OPENAI = [
    (SIGNED_IN, "models"),
    (MEMBERS, "chat/completions models/<name>"),
    (ONE_REQUEST, "feedback"),
    (SIGNED_IN, "files fine_tuning/jobs"),
    (OWNER_ALONE, "files/<file> files/<file>/content"),
    (OWNER_ALONE, "fine_tuning/jobs/<job> fine_tuning/jobs/<job>/events fine_tuning/jobs/<job>/cancel"),
    (rule(OUT, OUT, ABSENT, ABSENT, ABSENT), "<name>"),
]
ROUTES = (
    {"": SIGNED_IN, "api/v1/": rule(*[ABSENT] * 5)}
    | under("", PAGES)
    | under("api/v1/", API)
    | under("v1/", OPENAI)
)
# Where one method's rule is not its route's.
METHODS = {("POST", "rounds/<pk>/promotion/"): STAFF_DECIDE}
# What a request must hold to get as far as the check of who sent it. The name of an id stands for it.
QUERY = "?offset=0&scorer=exact&ids={rounds}&ids={failed}&round={rounds}&round={failed}"
MODEL = f"owner/{PROJECT}:bare"
ADDRESSES = {"v1/models/<name>": f"/v1/models/{MODEL}"}
BODIES = {
    "api/v1/datasets/<pk>/edit": {"fixes": "datasets"},
    "api/v1/datasets/<pk>/check": {"round": "rounds"},
    "api/v1/projects/<owner>/<name>/guards/<guard>": {"dataset": "datasets"},
    "api/v1/projects/<owner>/<name>/members": {"user": "outsider", "role": "viewer"},
    "api/v1/rounds/<pk>/publications": {"repository": "hf:acme/x"},
    "v1/chat/completions": {"model": MODEL, "messages": [{"role": "user", "content": "hello"}]},
    "v1/feedback": {"id": "first", "good": True},
    "api/v1/trials/<pk>/train": {"steps": 1},
    "api/v1/projects/<owner>/<name>/tokens": {"name": "app"},
}

# Django makes the routes of each of these, and guards them all in one place.
ADMIN_MODELS = {
    "user",
    "machine",
    "launch",
    "round",
    "candidate",
    "trial",
    "promotion",
    "project",
    "allowedservice",
}
SOCKETS = {
    "ws/machine/": MACHINE,
    "ws/page/": SIGNED_IN,
    "ws/rounds/<pk>/": rule(OUT, OUT, OUT, IN, IN, viewer=IN, editor=IN),
    "": rule(*[OUT] * 5),
}


def rule_for(method, route):
    found = METHODS.get((method, route), ROUTES[route])
    return found[method != "GET"] if isinstance(found, tuple) else found
