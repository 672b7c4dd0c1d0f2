from utl.vocabulary.word_filter import Category, WordFilter


def test_hypernyms_and_hyponyms_are_excluded_by_id_and_by_name():
    words = ["beagle", "Dog", "canine", "cat", "T-shirt", "teapot"]
    by_id = WordFilter([Category("x", "pooch", "n02084071")])
    assert by_id.are_unrelated(words) == [False, False, False, True, True, True]
    by_name = WordFilter.from_names(["dogs", "t_shirts"])
    assert by_name.are_unrelated(words) == [False, False, False, True, False, True]
