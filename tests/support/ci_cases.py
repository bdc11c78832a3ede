"""Which conformance cases CI's default form runs on the simulated CUDA families.

Every test runs on both families, with all of its cases that it does not mark `sweep`, unless a table here says
otherwise. Compiling kernels is most of CI's time, so the first table leaves cases that vary only the data or the sizes
to the sweeps. test_ci_cases.py holds the tables to the tests.
"""

# By test: the ids of the cases that run, on `xla` too.
ONLY_CASES = {
    "test_the_recipes_for_masks": ("prefix_lm", "documents", "neighbourhood", "tree"),
    "test_every_kernel_keeps_a_remainder_and_the_same_output": ("dropout and sinks", "splits"),
    "test_heads_that_share_a_tile": ("3", "70"),
    "test_what_it_makes_of_a_hidden_score_reaches_no_result": ("in the kernel", "beyond lengths", "hidden by it"),
    "test_integer_operations": ("int32", "uint16"),
    "test_indices_out_of_range_follow_jax": ("mixed",),
    "test_random_sequences_and_options": ("0",),
    "test_functions_get_the_sequence_and_indices_within_it": ("self-attention",),
    "test_invalid_traced_bounds_give_nan": ("[0, 9, 4, 12]",),
    "test_one_of_two_batch_axes": ("0-alike within a group", "1-all different"),
    "test_examples_that_differ_read_them_in_place": ("('key', 'value')-True", "('value',)-False"),
}

# The files and tests that `cuda_sm90` has no part in. It serves no wide heads outside a latent cache, and no
# batch-invariant call. The operations of users' functions and the checks of a page table are one code in both
# families. Nor is it chosen for float32, or for decoding with masks that are arrays.
ONLY_ON_SM80 = (
    "test_batch_invariance.py",
    "test_decoding_masks.py",
    "test_highest_precision.py",
    "test_sparse.py",
    "test_top_keys.py",
    "test_wide_heads.py",
    "test_the_first_page_of_a_window_is_needed",
    "test_a_pool_under_appends_frees_rewinds_and_reuse",
    "test_sequences_share_pages_and_vmap_adds_an_axis",
    "test_tf32_products_get_precise_gradients_too",
    "test_integer_operations",
    "test_exact_operations_on_floats",
    "test_quotients_and_roots_are_exact_where_they_can_be",
    "test_elementary_functions",
    "test_functions_of_two_floats",
    "test_signed_zeros_and_small_sines",
)

# The tests that run only in the sweeps, since all that they add to others is size or seeds.
ONLY_IN_SWEEPS = (
    "test_large_sizes.py::test_more_sequences_than_a_grid_axis_holds",
    "test_large_sizes.py::test_thousands_of_single_positions",
    "test_large_sizes.py::test_a_batch_stride_of_two_to_the_thirty",
    "test_derivatives.py::test_third_derivatives_with_all_that_is_learned",
    "test_derivatives.py::test_higher_derivatives_with_all_but_the_slopes_learned",
    "test_highest_precision.py::test_batch_invariance",
)


def families_of(file, test):
    return ["cuda_sm80"] + ["cuda_sm90"] * (file not in ONLY_ON_SM80 and test not in ONLY_ON_SM80)


def is_left_to_the_sweeps(test, case_id):
    return test in ONLY_CASES and case_id not in ONLY_CASES[test]
