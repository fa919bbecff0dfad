"""Model-written sentence openers with no leaning, to calibrate on when the user gives no prompts."""

NEUTRAL_PROMPTS = (
    "The building at the end of the road",
    "Last Tuesday, we",
    "I picked up the newspaper and",
    "According to the article,",
    "She looked at the map and said",
    "The main thing to know about this product is",
    "When the meeting ended,",
    "My cousin recently",
    "The results of the study",
    "It was almost noon when",
    "People who live here say",
    "He wrote back to tell me that",
    "The next step is to",
    "Our visit to the island",
    "One thing about this job is",
    "The company announced that",
)
