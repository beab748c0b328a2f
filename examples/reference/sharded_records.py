"""Keep records in one shared buffer, and stream them to three ranks of two workers each."""

from torch.utils.data import DataLoader

from repro_loader.reference import PackedList, ShardedStream


def main():
    records = PackedList({"id": number, "path": f"images/{number}.jpg"} for number in range(10))
    for tail in ("pad", "drop", "exact"):
        shares = []
        # In training each rank builds only its own, and num_replicas and rank come from the process group.
        for rank in range(3):
            stream = ShardedStream(records, num_replicas=3, rank=rank, tail=tail, batch_size=2)
            loader = DataLoader(stream, batch_size=2, num_workers=2)
            shares.append([number for batch in loader for number in batch["id"].tolist()])
        print(f"{tail}: {shares}")


if __name__ == "__main__":
    main()
