from torch.utils.data import DataLoader, get_worker_info

from oarlock._torch_compat.data import hide_worker_info


def test_a_worker_goes_on_working_once_its_info_is_hidden():
    def collate(_):
        seen = get_worker_info() is not None
        hide_worker_info()
        return seen

    assert list(DataLoader(range(2), num_workers=1, collate_fn=collate)) == [True, False]
