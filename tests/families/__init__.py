import pytest

pytest.register_assert_rewrite("tests.families.checks")
