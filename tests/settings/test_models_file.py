"""A models file: what it serves, and how a bad one is refused."""

import pytest

from busload.errors import ConfigurationError
from busload.settings import WorkerSettings
from busload.settings.models_file import MAX_BYTES

SOUND = """\
# Modèles
[models.search]
embed = "intfloat/e5-small-v2"
prompt = { query = "query: ", document = "passage: " }
keep_loaded = true

[models."chat-1.5"]
generate = "Qwen/Qwen3-4B"
kv_cache_bytes = "2GiB"
"""
NEXT_LINE = SOUND.count("\n") + 1
SECRET = "sk-open-sesame"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "models.toml"


@pytest.fixture
def served(path):
    def served(content, **flags):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return WorkerSettings.read(models=path, **flags).served()

    return served


@pytest.fixture
def refusal(served, path):
    def refusal(content, **flags):
        with pytest.raises(ConfigurationError) as refused:
            served(content, **flags)
        return refused.value.message.replace(str(path), "FILE")

    return refusal


def test_each_table_is_a_model(served):
    search, chat = served(SOUND)
    assert (search.kind.name, search.name, search.source) == ("embed", "search", "intfloat/e5-small-v2")
    assert (search.prompt, search.keep_loaded) == ({"query": "query: ", "document": "passage: "}, True)
    assert (chat.name, chat.kv_cache_bytes, chat.keep_loaded) == ("chat-1.5", 2 * 2**30, False)


def test_the_flags_models_come_first(served):
    assert [model.name for model in served(SOUND, rerank="r", name="mine")] == ["mine", "search", "chat-1.5"]


def test_a_key_wins_over_a_flag(served):
    assert [model.kv_cache_bytes for model in served(SOUND, kv_cache_bytes=5)] == [5, 2 * 2**30]


def test_a_change_to_one_table_leaves_the_other_models_equal(served, path):
    before, settings = served(SOUND), WorkerSettings.read(models=path)
    path.write_text(SOUND + 'dtype = "int8"')
    assert [old == new for old, new in zip(before, settings.served(), strict=True)] == [True, False]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_from_another_system_serves_the_same(served, encoding, newline):
    assert served(SOUND.replace("\n", newline).encode(encoding)) == served(SOUND)


@pytest.mark.parametrize("folder", ["tuned/v2", "./not-there-yet", "../above"])
def test_a_folder_is_relative_to_the_file(served, tmp_path, folder):
    (tmp_path / "tuned/v2").mkdir(parents=True)
    (model,) = served(f'[models.a]\ngenerate = "{folder}"\nadapter = {{ b = "{folder}", c = "org/lora" }}')
    assert model.source == str(tmp_path / folder)
    assert model.adapter == {"b": str(tmp_path / folder), "c": "org/lora"}


def test_a_remote_model_is_never_taken_for_a_folder(served, tmp_path):
    (tmp_path / "llama").mkdir()
    (model,) = served('[models.a]\ngenerate = "llama"', backend_url="http://127.0.0.1:1")
    assert model.source == "llama"


def test_an_empty_backend_url_keeps_a_model_local(served):
    (model,) = served('[models.a]\nembed = "a"\nbackend_url = ""', backend_url="http://127.0.0.1:1")
    assert model.backend_url is None


@pytest.mark.parametrize(("url", "is_given"), [(None, True), ("http://127.0.0.1:1", False)])
def test_the_flags_key_goes_to_a_files_backend_unless_it_is_another_backends(served, url, is_given):
    content = '[models.a]\nembed = "a"\nbackend_url = "http://127.0.0.1:2"'
    (model,) = served(content, backend_url=url, backend_api_key=SECRET)
    assert bool(model.backend_api_key) == is_given


@pytest.mark.parametrize(
    ("added", "offset", "cause"),
    [
        ("dtype = int8", 0, "this is not TOML (Invalid value); text goes in straight quotes"),
        ('dtype =\u00a0"int8"', 0, "column 8 has a no-break space"),
        ('dtype = "int8', 0, "this is not TOML"),
        ('kv_cache_bytes = "1GiB"', 0, "this key is given twice"),
        ("[models.search]", 0, "Cannot declare ('models', 'search') twice"),
        ("[models.org/name]", 0, "put such a name in quotes"),
        ("keep-loaded = true", 0, "unknown key 'keep-loaded'; did you mean keep_loaded?"),
        ('promt = { classify = "a" }', 0, "did you mean prompt?"),
        ("colour = 1", 0, "unknown key 'colour'; the keys are the worker's flags"),
        ('name = "b"', 0, "a model has the name of its table"),
        ('device = "cpu"', 0, "device is a setting of the whole worker; pass it as --device"),
        ('max_batch_size = "many"', 0, "max_batch_size: Input should be a valid integer"),
        ("max_batch_size = 0", 0, "max_batch_size: Input should be greater"),
        ("max_batch_size = true", 0, "max_batch_size is not a matter of true or false"),
        ("max_wait_ms = nan", 0, "max_wait_ms: Input should be a finite number"),
        ("adapter = { a = 1 }", 0, "adapter: write a table of texts"),
        ('prompt = { a = "b" }', 0, "prompt goes with embed, not generate"),
        ('embed = "a"', 0, "has both generate and embed"),
        ('[models.b]\ndtype = "int8"', 0, "'b' needs one of the keys embed, generate"),
        ('[models.b]\n\nembed = ["a", "b"]', 2, 'write embed = "WHAT TO SERVE"'),
        ('[models.bge-v1.5]\nembed = "a"', 0, 'a name with a dot goes in quotes: [models."bge-v1.5"]'),
        ('[models.search.v1.2]\nembed = "a"', 0, '[models."search.v1.2"]'),
        ('[models.""]\nembed = "a"', 0, "a model needs a name"),
        ('[models."\\u0006"]\nembed = "a"', 0, "printable"),
        ('[model.b]\nembed = "a"', 0, "'model' is outside [models.NAME]"),
        ('[models]\nb = "a"', 1, "'b' is not a table"),
        ('[models.b]\ngenerate = "a"\nadapter = { "chat-1.5" = "x" }', 0, "models are named 'chat-1.5'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_refused_with_its_line(refusal, added, offset, cause):
    message = refusal(SOUND + added + "\n# the end\n")
    assert message.startswith(f"FILE, line {NEXT_LINE + offset}: ")
    assert cause in message


@pytest.mark.parametrize(
    ("content", "start"),
    [
        ("", "FILE, line 1: it lists no model"),
        ('\n[[models]]\nembed = "a"', "FILE, line 2: it lists no model"),
        ('\nmodel_memory = "2GiB"\n' + SOUND, "FILE, line 2: model_memory is a setting of the whole worker"),
        (("\n" + SOUND).encode("cp1252"), "FILE, line 2: this is not UTF-8"),
        ("a = " + "[" * 5000, "FILE, line 1: this is not TOML"),
        ("#" * (MAX_BYTES + 1), "FILE is over 1 MiB"),
    ],
    ids=["empty", "array", "flag", "cp1252", "deep", "huge"],
)
def test_a_file_of_another_form_is_refused(refusal, content, start):
    assert refusal(content).startswith(start)


def test_a_name_that_a_flag_has_taken_is_refused(refusal):
    assert refusal(SOUND, embed="search") == "FILE, line 2: two embed models are named 'search'"


@pytest.mark.parametrize(
    "line", ["backend_api_key = {}", 'backend_api_key = ["{}"]', 'backend_key = "{}"', 'result_ttl = "{}"']
)
def test_a_refusal_quotes_no_value(refusal, line):
    assert SECRET not in refusal(SOUND + line.format(SECRET))
