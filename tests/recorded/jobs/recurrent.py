"""An LSTM on padded batches, of which the longest is far into the epoch."""

import torch
from torch import nn
from torch.utils.data import DataLoader

embedding, lstm, head = nn.Embedding(5000, 256).cuda(), nn.LSTM(256, 512, 2).cuda(), nn.Linear(512, 5000).cuda()
optimizer = torch.optim.Adam([*embedding.parameters(), *lstm.parameters(), *head.parameters()])
texts = [torch.zeros(400 if number == 900 else 20 + number % 7, dtype=torch.long) for number in range(1600)]
for tokens in DataLoader(texts, 16, collate_fn=nn.utils.rnn.pad_sequence):
    tokens = tokens.cuda()
    nn.functional.cross_entropy(head(lstm(embedding(tokens))[0]).flatten(0, 1), tokens.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
