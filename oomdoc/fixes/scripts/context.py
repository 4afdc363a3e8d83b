"""What a fix is told about a script, and the experiments that it may ask for."""

import contextlib
import dataclasses
from dataclasses import dataclass, field
from typing import Any

from oomdoc.editing.rewrites import NoSafeRewrite
from oomdoc.fixes.context import FixContext
from oomdoc.fixes.edit import Edit
from oomdoc.fixes.scripts.printing import Printed, printed
from oomdoc.fixes.scripts.switching import SettingValues, settings_for, written_out
from oomdoc.fixes.scripts.users_code import UsersCode
from oomdoc.jobs.command.plan import PRETRAINED, ScriptOptions, ScriptPlan, Sites
from oomdoc.jobs.command.training import Training
from oomdoc.jobs.settings.overrides import overridden_in
from oomdoc.jobs.settings.switches import Switch
from oomdoc.jobs.shortening.route import Route
from oomdoc.record.cards import unlimited
from oomdoc.record.schema import Ceilings, Coverage
from oomdoc.trials.runner import Runner
from oomdoc.watcher.case import Case


@dataclass(frozen=True)
class ScriptContext(FixContext):
    """search/find_fixes.py makes one. Its runner remembers trials, so asking a question again costs nothing."""

    runner: Runner
    cases: tuple[Case, ...]  # what watching it showed, in the whole job and where it ran out
    ceilings: Ceilings | None
    code: UsersCode = field(default_factory=UsersCode)

    @property
    def facts(self) -> ScriptPlan:
        assert self.plan.script
        return self.plan.script

    @property
    def sites(self) -> Sites:
        return self.facts.sites

    @property
    def is_inference(self) -> bool:
        return not self.facts.trains

    @property
    def is_pretrained(self) -> bool:
        return bool(self.sites.model and PRETRAINED in self.sites.model.abilities)

    @property
    def route_to_end(self) -> Route:
        """The shortest route that reaches the job's end, and no shorter than it takes to show the job's peak."""
        return Route.WHOLE if self.runner.route is Route.WHOLE else Route.SOME_EPOCHS

    def own_switch(self, setting_values: SettingValues) -> tuple[Switch, Any] | None:
        """The job's first switch that can be given one of these values, with that value."""
        settings = settings_for(self.facts.switches, setting_values)
        return next((setting for setting in settings if self.can_set(*setting)), None)

    def can_set(self, switch: Switch, value: Any) -> bool:
        with contextlib.suppress(NoSafeRewrite):
            written_out({switch: value}, self.code, self.facts)
            return True
        return False

    def options_with(self, edit: Edit) -> ScriptOptions:
        """The options of a trial that changes the job just as the user would. Raises `NoSafeRewrite` if none can."""
        assert isinstance(self.options, ScriptOptions)
        asked = dataclasses.replace(self.options, overridden=edit.settings)
        overridden = overridden_in(asked, self.facts) | dict(edit.settings)
        settings, keywords = written_out(overridden, self.code, self.facts)
        rewrites = (*edit.rewrites, *keywords)
        knob = self.facts.batch_knob
        if knob and knob.is_count and list(settings) == [knob] and settings == dict(edit.settings):
            # The search for the ceiling asks in this form, so its trials serve.
            return dataclasses.replace(self.options, batch=settings[knob], rewrites=rewrites)
        return dataclasses.replace(asked, overridden=tuple(settings.items()), rewrites=rewrites)

    def printed(self, edit: Edit) -> Printed:
        return printed(self.options_with(edit), self.facts)

    def why_unwritable(self, edit: Edit) -> str:
        """Empty if the edit can be written as a command and a patch."""
        try:
            self.printed(edit)
        except NoSafeRewrite as reason:
            return str(reason)
        return ""

    def training(self, edit: Edit | None = None) -> Training | None:
        """How the job trains, as it is or with an edit. None if it cannot be run that far."""
        if edit and self.why_unwritable(edit):
            return None
        options = self.options_with(edit) if edit else self.options
        assert isinstance(options, ScriptOptions)
        card = None if self.runner.is_real else unlimited(self.card)
        outcome = self.runner.run(dataclasses.replace(options, notes_training=True), card, route=Route.FIRST_STEPS)
        return outcome.training if outcome.fits else None

    def whole_run(self, edit: Edit | None = None) -> Coverage | None:
        """The whole job's steps and epochs. None if it was not seen to its end."""
        if edit and self.why_unwritable(edit):
            return None
        options, route = (self.options_with(edit), self.route_to_end) if edit else (self.options, Route.WHOLE)
        coverage = self.runner.on_card_and_whole(options, route)[1].coverage
        return coverage if coverage and coverage.reached_end else None
