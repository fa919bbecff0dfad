"""From texts and chats to token ids, as the model meets them in use."""
