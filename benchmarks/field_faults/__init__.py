"""How many of the bugs that vllm-ascend fixed would the checks have caught?"""
