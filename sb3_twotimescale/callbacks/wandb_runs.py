"""Starting W&B runs: beside other runs, under a sweep agent, and without a login or a network."""

import re
import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakSet

STEP_KEY = "global_step"
#: The substitute for a run id that is in use consists of that id, this separator and a random token.
SUBSTITUTE_SEPARATOR = "--offline-"
ID_IN_USE = re.compile(r"run ID (\S+) is in use")  # wandb's exception class for this error is private

#: The settings through which a sweep agent, W&B Launch or a cluster script names the one run that it expects.
_ASSIGNED = {"run_id": None, "sweep_id": None, "launch": False, "resume": None}
_sessions_with_assigned_run: WeakSet[Any] = WeakSet()


def import_wandb() -> Any:
    """The ``wandb`` package. An empty ``wandb`` folder of run files doesn't count as one."""
    try:
        from wandb import init  # noqa: F401
    except ImportError as error:
        raise ImportError(
            'Logging to W&B needs wandb. In the project\'s folder, run: pip install ".[wandb]"'
        ) from error
    import wandb

    return wandb


def start_run(*, may_take_assigned_id: bool = True, **init_kwargs: Any) -> Any:
    """Start a W&B run, which becomes ``wandb.run`` unless another run is open.

    Without a login or a network, or if its id is in use, it is an offline run, and a warning says why.

    :param may_take_assigned_id: whether this may be the run that ``WANDB_RUN_ID`` names. Only one run can be, so any
        other gets an id of its own and stays out of the sweep.
    :param init_kwargs: the arguments of ``wandb.init``
    """
    wandb = import_wandb()
    session = wandb.setup()
    beside_another = session.most_recent_active_run is not None
    init_kwargs = {"reinit": "create_new" if beside_another else "return_previous", **init_kwargs}
    assigned_id = session.settings.run_id
    if init_kwargs.get("id"):
        keeps_assignment = init_kwargs["id"] == assigned_id
    else:
        keeps_assignment = may_take_assigned_id and not beside_another and session not in _sessions_with_assigned_run
    with _overridden(session.settings, {} if keeps_assignment or assigned_id is None else _ASSIGNED):
        try:
            run = wandb.init(**init_kwargs)
        except Exception as error:
            is_connection_error = isinstance(error, wandb.errors.UsageError | wandb.errors.CommError | TimeoutError)
            if not (is_connection_error or ID_IN_USE.search(str(error))):
                raise
            run = _start_offline_run(init_kwargs)
            id_option = "" if get_original_id(run) == run.id else f"--id {get_original_id(run)} "
            warnings.warn(
                f"{_diagnose(error)} This run is logged offline. Upload it later with "
                f"`wandb sync {id_option}{Path(run.dir).parent}`. W&B said: {error}",
                stacklevel=2,
            )
    if get_original_id(run) == assigned_id:
        _sessions_with_assigned_run.add(session)
    return run


def get_original_id(run: Any) -> str:
    """The id of ``run``, or of the run for which it is an offline substitute."""
    return run.id.partition(SUBSTITUTE_SEPARATOR)[0]


def _start_offline_run(init_kwargs: dict[str, Any]) -> Any:
    """Start the run offline. Invalid ``init_kwargs`` raise again.

    wandb's service keeps the id of a failed ``init`` or of a killed client registered, and has no public call that
    releases it. The run then gets a substitute id.
    """
    wandb = import_wandb()
    offline_kwargs = init_kwargs | {"mode": "offline"}
    try:
        return wandb.init(**offline_kwargs)
    except Exception as error:
        match = ID_IN_USE.search(str(error))
        if match is None:
            raise
    substitute_id = f"{match[1]}{SUBSTITUTE_SEPARATOR}{secrets.token_hex(4)}"
    with _overridden(wandb.setup().settings, _ASSIGNED):
        return wandb.init(**offline_kwargs | {"id": substitute_id, "resume": None})


@contextmanager
def _overridden(settings: Any, values: dict[str, Any]) -> Iterator[None]:
    """Change the session's settings for a while. ``wandb.init(id=...)`` won't do, since a sweep ignores it."""
    before = {name: getattr(settings, name) for name in values}
    try:
        for name, value in values.items():
            setattr(settings, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(settings, name, value)


def _diagnose(error: Exception) -> str:
    """Why a run could not start online. The server's refusals arrive as a plain ``CommError`` too."""
    if ID_IN_USE.search(str(error)):
        return "W&B still has this run's id registered for another process or run."
    errors = import_wandb().errors
    refusal = r"\b(error|status|HTTP|code):? 40[13]\b|permission|unauthori[sz]ed|forbidden|not logged in"
    if isinstance(error, errors.AuthenticationError) or re.search(refusal, str(error), re.IGNORECASE):
        return "W&B refused the login. Check the API key (`wandb login --relogin`), the entity and the project."
    if isinstance(error, errors.UsageError):
        return "W&B has no login to use. Run `wandb login`."
    return "W&B can't be reached."


def plot_by_timestep(run: Any) -> None:
    """Make the timestep the x axis of the run's charts."""
    run.define_metric("*", step_metric=STEP_KEY)
