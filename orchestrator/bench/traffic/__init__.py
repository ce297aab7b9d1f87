"""Makes the requests of one point, from random words or from a dataset. Nothing here sends them.

- random_prompts.py makes prompts of set lengths, alone or in conversations.
- dataset_file.py parses the user's file, and dataset.py keeps as much of it as a sweep needs.
- dialogues.py and mooncake.py turn the two kinds of dataset row into requests.
- batches.py has the parts that all of those build with.
"""
