"""The ordered rule table, which alone turns a point's values into its verdict."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from mskacnn.decision.values import Group, Value
from mskacnn.frozen import Verdict

type Cause = Literal["part", "rig", ""]

_OPERATORS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le, "+": operator.add}
_OPERATORS |= {"and": operator.and_, "or": operator.or_}


@dataclass(frozen=True)
class Expression:
    """A named input if it has no `operands`, or else an operator on two of them."""

    symbol: str
    operands: tuple[Expression | float, ...] = ()

    def evaluate(self, inputs: Mapping[str, Any]) -> Any:
        """Return the result for `inputs` by name: numbers, or arrays or graph tensors that have Python's operators."""
        if not self.operands:
            return inputs[self.symbol]
        left, right = (item.evaluate(inputs) if isinstance(item, Expression) else item for item in self.operands)
        return _OPERATORS[self.symbol](left, right)

    def __str__(self) -> str:
        texts = (
            f"{item:g}" if not isinstance(item, Expression) else f"({item})" if self._is_nested(item) else str(item)
            for item in self.operands
        )
        return f" {self.symbol} ".join(texts) or self.symbol

    def _is_nested(self, operand: Expression) -> bool:
        return {self.symbol, operand.symbol} == {"and", "or"}

    def __gt__(self, other: float) -> Expression:
        return Expression(">", (self, other))

    def __ge__(self, other: float) -> Expression:
        return Expression(">=", (self, other))

    def __lt__(self, other: float) -> Expression:
        return Expression("<", (self, other))

    def __le__(self, other: float) -> Expression:
        return Expression("<=", (self, other))

    def __add__(self, other: Expression) -> Expression:
        return Expression("+", (self, other))

    def __and__(self, other: Expression) -> Expression:
        return Expression("and", (self, other))

    def __or__(self, other: Expression) -> Expression:
        return Expression("or", (self, other))


class Rule(NamedTuple):
    name: str
    verdict: Verdict
    cause: Cause
    condition: Expression
    cited: tuple[Group, ...] = ()  # the groups whose values make up the reason, in that order


def _get_ratio(group: Group) -> Expression:
    return Expression(f"{group}_ratio")


def _build_check(name: str, verdict: Verdict, cause: Cause, group: Group, *also_cited: Group) -> Rule:
    return Rule(name, verdict, cause, _get_ratio(group) > 1, (group, *also_cited))


FAULT_GROUPS = (Group.LINE, Group.TONAL_LINE, Group.NETWORK)
MIN_JOINT_RATIO = 0.25  # for one kind of evidence to count beside the other
JOINT_RATIO = 1.8  # at which the lines fail a part, alone or added to the network
SURE_NETWORK_RATIO = 1.6
SHAFT_IMPACT_SCORE = 12.0  # from here on, a rub or a loose fit can mislead the network
_LEARNED_GROUPS = (*FAULT_GROUPS, Group.SUSTAINED, Group.TRANSIENT)
_RAW_INPUTS = ("network_log_odds", "shaft_impact_score", "unconfirmed_lines")
_FAIL, _RETEST = Verdict.FAIL, Verdict.RETEST


def build_rules(
    joint_ratio: float = JOINT_RATIO, min_ratio: float = MIN_JOINT_RATIO, far_ratio: float = 2.0
) -> tuple[Rule, ...]:
    """Return the table. The parameters are the limit ratios at which a part fails; only benchmarks vary them."""
    line, tonal, network = map(_get_ratio, FAULT_GROUPS)
    log_odds, shaft_score, unconfirmed = map(Expression, _RAW_INPUTS)
    largest, no_shaft_impacts = Expression("limit_ratio"), shaft_score < SHAFT_IMPACT_SCORE
    has_lines = (line >= min_ratio) & (line + network >= joint_ratio) & ((line > 1) | (network > 1))
    # Beating tones mimic tonal lines, so these count only together with the network.
    has_tonal = (tonal >= min_ratio) & (network >= min_ratio) & (tonal + network > 2) & no_shaft_impacts
    is_network_sure = (network >= SURE_NETWORK_RATIO) & (log_odds >= 0) & no_shaft_impacts
    return (
        _build_check("not_scored", Verdict.ERROR, "rig", Group.ERROR),
        _build_check("invalid_signal", _RETEST, "rig", Group.SIGNAL),
        _build_check("wrong_conditions", _RETEST, "rig", Group.CONDITION),
        _build_check("set_limit", _FAIL, "part", Group.SET_LIMIT),
        Rule("fault_lines", _FAIL, "part", has_lines & (unconfirmed <= 0), FAULT_GROUPS),
        Rule("network", _FAIL, "part", is_network_sure | has_tonal, FAULT_GROUPS),
        _build_check("record_failed", _FAIL, "part", Group.RECORD_FAILED),
        _build_check("incomplete_test", _RETEST, "rig", Group.COMPLETENESS, *_LEARNED_GROUPS),
        Rule("far_past_limit", _FAIL, "part", _get_ratio(Group.SUSTAINED) >= far_ratio, (Group.SUSTAINED,)),
        Rule("learned_limit", _RETEST, "part", Expression("learned_ratio") > 1, _LEARNED_GROUPS),
        _build_check("record_pending", _RETEST, "part", Group.RECORD_PENDING),
        Rule("within_limits", Verdict.PASS, "", largest <= 1),
    )


RULES = build_rules()
UNDECIDED = Rule("undecided", _RETEST, "rig", Expression("no rule above applies"))  # so that a NaN cannot pass
_INPUT_BY_GROUP = {group: _get_ratio(group).symbol for group in Group}


def collect_inputs(values: Sequence[Value]) -> dict[str, float]:
    """Return the table's inputs. A group's ratio is at least 0. `limit_ratio` is NaN if any is, or none has a limit."""
    inputs = dict.fromkeys((*_INPUT_BY_GROUP.values(), *_RAW_INPUTS), 0.0)
    ratios = []
    for value in values:
        if value.name in _RAW_INPUTS:
            inputs[value.name] = value.value
        if value.limit:
            name = _INPUT_BY_GROUP[value.group]
            inputs[name] = max(inputs[name], value.limit_ratio)
            ratios.append(value.limit_ratio)
    inputs["learned_ratio"] = max(inputs[_INPUT_BY_GROUP[group]] for group in _LEARNED_GROUPS)
    inputs["limit_ratio"] = math.nan if any(map(math.isnan, ratios)) else max(ratios, default=math.nan)
    return inputs


def find_matching_rules(inputs: Mapping[str, float]) -> list[Rule]:
    """Return the rules whose conditions hold for `inputs`, in the table's order. The first one decides."""
    return [rule for rule in RULES if rule.condition.evaluate(inputs)] or [UNDECIDED]
