import pytest

from lstmdoctor.errors import InputError, Unavailable
from lstmdoctor.options import Options
from lstmdoctor.results import Finding
from lstmdoctor.rules.engine import all_rules, arrange, judge, validate
from lstmdoctor.rules.symptoms import SYMPTOMS


def arranged(**severities):
    findings = [
        Finding(severity, "", "", "", rule=rule.replace("_", "-")) for rule, severity in severities.items()
    ]
    return [(finding.rule, finding.caused_by) for finding in arrange(findings)]


def test_symptoms_follow_their_root_cause_however_long_the_chain():
    assert arranged(
        no_skill="error", dead_hidden_state="error", saturated_gates="error", unscaled_input="warning"
    ) == [
        ("unscaled-input", None),
        ("saturated-gates", "unscaled-input"),
        ("dead-hidden-state", "unscaled-input"),
        ("no-skill", "unscaled-input"),
    ]


def test_a_note_explains_nothing_and_comes_last():
    assert arranged(unscaled_input="note", saturated_gates="error") == [
        ("saturated-gates", None),
        ("unscaled-input", None),
    ]


def test_every_cause_is_a_deeper_rule_and_every_rule_has_a_row():
    rules = all_rules()
    for rule in rules.values():
        assert all(cause == "*" or rules[cause].depth < rule.depth for cause in rule.symptom_of), rule.id
    assert sorted(name for row in SYMPTOMS for name in row.rules) == sorted(rules)


def test_a_missing_measurement_skips_a_rule_with_its_reason():
    class Nothing:
        def __getattr__(self, name):
            raise Unavailable("no data")

    findings, skipped = judge(Nothing(), ["data"], Options(ignore=("no-skill",)))
    assert findings == []
    assert {each.rule: each.reason for each in skipped if each.reason != "no data"} == {"no-skill": "ignored"}


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        (Options(select=("no-skil",)), "did you mean no-skill"),
        (Options(thresholds={"gate-order": {"z": 1}}), "odds"),
    ],
)
def test_unknown_names_are_errors(options, hint):
    with pytest.raises(InputError, match=hint):
        validate(options)


@pytest.mark.parametrize(("other", "severity"), [("lagged-copy", "warning"), ("random-state", "note")])
def test_an_unsettled_note_becomes_the_cause_when_its_symptom_shows(other, severity):
    sign = Finding("note", "", "", "", rule="saturated-gates", unsettled=True)
    findings = arrange([Finding("error", "", "", "", rule=other), sign])
    assert (sign.severity, findings[0] is sign) == (severity, severity == "warning")
